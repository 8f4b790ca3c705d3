"""Flower's private names for masking and encryption."""

from flwr.common.secure_aggregation.crypto.shamir import combine_shares, create_shares
from flwr.common.secure_aggregation.crypto.symmetric_encryption import (
    decrypt,
    encrypt,
    generate_shared_key,
)
from flwr.supercore.primitives import asymmetric
from flwr.supercore.primitives.asymmetric import bytes_to_public_key
