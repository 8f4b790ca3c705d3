"""Flower's SuperNode, in a process that ends when its main thread does.

When a new server does not know it, two of its threads each interrupt it. The second can break off
its shutdown, and its other threads would then keep a dead SuperNode running for ever.
"""

import os
import traceback

from flwr.supernode.cli import flower_supernode

if __name__ == "__main__":
    try:
        flower_supernode()
    except (KeyboardInterrupt, Exception):
        traceback.print_exc()
        os._exit(1)
