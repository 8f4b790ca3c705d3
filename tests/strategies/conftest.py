from typing import NamedTuple

import pytest

from fade_flower.training.job import Job
from fade_flower.training.local import Trainer


class Call(NamedTuple):
    job: Job
    steps: int
    samples: int
    start: dict


@pytest.fixture
def script(monkeypatch):
    """`script(rule)` replaces SGD, and nothing else, with `rule(call, name, tensor)`.

    It returns the calls by round and client, which fill in as a run goes.
    """

    def install(rule):
        calls = {}

        def update(self, job, shard, tensors, steps, stop):
            parts = job.trained_parts(self.architecture)
            start = {name: tensors[name].clone() for part in parts for name in part.blanks}
            calls[job.server_round, job.client] = call = Call(job, steps, len(shard), start)
            return {
                name: rule(call, name, tensor) if tensor.is_floating_point() else tensor
                for name, tensor in start.items()
            }, 0.0

        monkeypatch.setattr(Trainer, "_update", update)
        return calls

    return install
