"""Flower's SuperNode, in a process that ends when its main thread does.

When a new server does not know it, two of its threads each interrupt it. The second can break off
its shutdown, and its other threads would then keep a dead SuperNode running for ever.
"""

import os
import threading
import traceback

import httpx
from flwr.supernode.cli import flower_supernode


def _explain(ending: threading.ExceptHookArgs) -> None:
    error = ending.exc_value
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401:
        print("The server no longer knows this SuperNode, as when a new run has started.")
    else:
        threading.__excepthook__(ending)


if __name__ == "__main__":
    threading.excepthook = _explain
    try:
        flower_supernode()
    except (KeyboardInterrupt, Exception):
        traceback.print_exc()
        os._exit(1)
