"""Flower's private names that bundle an app."""

from flwr.cli.build import build_fab_from_files
from flwr.cli.utils import collect_files
