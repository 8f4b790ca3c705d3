"""Flower's SecAgg+ for one group, paused at each exchange, so that all groups keep in step.

The workflow blocks on its Grid. So it runs on a thread, against a stand-in for the Grid and for the
legacy strategy, and its messages are sent by whoever holds this.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key

from fade_flower.server.serving import flowers_log_from

LEAST_GROUP, MOST_SHARES = 3, 21
# Flower rounds to 32-bit integers. The modulus leaves room to add 2**18 of them.
LEVELS, MODULUS = 2**30, 2**48


def threshold(size: int) -> int:
    """Of a client's neighbours, itself included, so many must stay to the end."""
    return max(LEAST_GROUP, min(size, MOST_SHARES) // 2 + 1)


class GroupWorkflow:
    def __init__(self, nodes: Sequence[int], server_round: int, limit: float) -> None:
        self.nodes = nodes
        self.mean: torch.Tensor | None = None
        self.reason = f"fewer than {threshold(len(nodes))} of its {len(nodes)} clients were left"
        self._asked = SimpleQueue[list[Message]]()
        self._answered = SimpleQueue[list[Message] | None]()
        self._thread = threading.Thread(target=self._run, args=(server_round, limit), daemon=True)
        self._thread.start()

    def next_messages(self) -> list[Message]:
        """Empty once it has ended: with a `mean`, or halted for a `reason`."""
        messages = self._asked.get()
        for message in messages:  # They may share one record, from which each node pops a key.
            message.content = deepcopy(message.content)
        return messages

    def answer(self, replies: Iterable[Message]) -> None:
        self._answered.put(list(replies))

    def close(self) -> None:
        self._answered.put(None)
        self._thread.join()

    def _run(self, server_round: int, limit: float) -> None:
        state = RecordDict({MAIN_PARAMS_RECORD: ArrayRecord()})
        state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: server_round})
        try:
            workflow = SecAggPlusWorkflow(
                num_shares=MOST_SHARES if len(self.nodes) > MOST_SHARES else 1.0,
                reconstruction_threshold=threshold(len(self.nodes)),
                max_weight=1.0,
                clipping_range=float(limit),
                quantization_range=LEVELS,
                modulus_range=MODULUS,
            )
            stand_in = cast(Any, self)
            workflow(stand_in, LegacyContext(Context(0, 0, {}, state, {}), strategy=stand_in))
        except Exception as error:  # It reads the nodes' replies unchecked.
            self.reason = f"a reply broke the protocol: {error!r}"
        finally:
            self._asked.put([])

    # The workflow calls these three.

    def send_and_receive(self, messages: Iterable[Message], timeout: None) -> list[Message]:
        self._asked.put(list(messages))
        if (replies := self._answered.get()) is None:
            raise InterruptedError
        return replies

    def configure_fit(self, server_round: int, parameters: Any, manager: Any) -> list[Any]:
        return [(SimpleNamespace(node_id=node), FitIns(parameters, {})) for node in self.nodes]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[Any, FitRes]], failures: Any
    ) -> tuple[None, dict[str, Any]]:
        self.mean = torch.from_numpy(parameters_to_ndarrays(results[0][1].parameters)[0])
        return None, {}


@contextmanager
def workflows(
    groups: Iterable[Sequence[int]], server_round: int, limit: float
) -> Iterator[list[GroupWorkflow]]:
    """Without Flower's log, which knows of one group, and of no clients."""
    with flowers_log_from(logging.CRITICAL), ExitStack() as stack:
        begun = (GroupWorkflow(nodes, server_round, limit) for nodes in groups)
        yield [stack.enter_context(closing(workflow)) for workflow in begun]
