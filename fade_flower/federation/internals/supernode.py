"""Flower's private names with which `fade join` starts a SuperNode."""

from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.nodestate import NodeState
