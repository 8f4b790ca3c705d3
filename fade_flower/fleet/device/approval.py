"""Whether a device's owner has approved a bundle."""

import ssl

import httpx

from fade_flower.errors import FadeError
from fade_flower.fleet.bundles import MOST_SIGNATURE_BYTES, Bundle, is_signed
from fade_flower.fleet.device.link import patiently
from fade_flower.fleet.folders import DeviceFolder


def check_approved(bundle: Bundle, device: DeviceFolder) -> None:
    digest = bundle.digest
    if digest in device.bundles:
        return
    signatures = patiently(_signatures, digest, device) if device.signers else b""
    if not is_signed(digest, signatures, device.signers):
        raise FadeError(
            f"its owner has not approved this code, whose hash is {digest}. It has to be signed "
            "by one of the signers in device.toml (`fade fleet sign`), or be among its bundles."
        )


def _signatures(digest: str, device: DeviceFolder) -> bytes:
    """Fetch a bundle's signatures from the server, which cannot make one."""
    trust = ssl.create_default_context(cafile=device.authority)
    with httpx.stream("GET", f"https://{device.address}/signatures/{digest}", verify=trust) as got:
        if got.is_server_error:
            got.raise_for_status()
        return next(got.iter_raw(MOST_SIGNATURE_BYTES), b"")
