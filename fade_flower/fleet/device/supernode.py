"""Flower's SuperNode, in a process that ends when its main thread does.

When a new server does not know it, two of its threads each interrupt it. The second can break off
its shutdown, and its other threads would then keep a dead SuperNode running for ever.
"""

import gc
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

import httpx

from fade_flower.federation.internals.supernode import (
    NodeState,
    flower_supernode,
    start_client_internal,
)


def _explain(ending: threading.ExceptHookArgs) -> None:
    error = ending.exc_value
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401:
        print("The server no longer knows this SuperNode, as when a new run has started.")
    else:
        threading.__excepthook__(ending)


def without_stale_replies(pull: Callable[..., int | None]) -> Callable[..., int | None]:
    """Wrap Flower's step that fetches a message, so that it first drops any reply that is waiting.

    A quick job may answer a message whose receipt the SuperNode then fails to confirm. Flower would
    send that reply in place of the next, and each later one a message late.
    """

    def pull_afresh(*, state: NodeState, **more: Any) -> int | None:
        for stale in state.get_messages_legacy(is_reply=True):
            state.delete_messages(message_ids=[stale.metadata.message_id])
            state.object_store.delete(stale.metadata.message_id)
        return pull(state=state, **more)

    return pull_afresh


def with_collection(push: Callable[..., None]) -> Callable[..., None]:
    """Wrap Flower's step that sends a reply, so that it then frees the bytes of that exchange.

    They lie in reference cycles, and Python, which counts only objects, would let them pile up.
    """

    def push_and_collect(*given: Any, **named: Any) -> None:
        push(*given, **named)
        gc.collect()

    return push_and_collect


if __name__ == "__main__":
    flowers_pull = start_client_internal._pull_and_store_message
    start_client_internal._pull_and_store_message = without_stale_replies(flowers_pull)
    start_client_internal._push_messages = with_collection(start_client_internal._push_messages)
    threading.excepthook = _explain
    gc.freeze()  # So a collection need not go through all that was imported.
    try:
        flower_supernode()
    except (KeyboardInterrupt, Exception):
        traceback.print_exc()
        os._exit(1)
