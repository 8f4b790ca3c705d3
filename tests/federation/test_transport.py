import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, metrics, summary, train
from hypothesis import given
from hypothesis import strategies as st

from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.training.fast.rewrites import channels_last
from fade_flower.core.updates.sums import Sum, add_into
from fade_flower.federation.node import train as node_train
from fade_flower.federation.server.collector import Cost, deal
from fade_flower.federation.wire.arrays import decode, encode, flatten, unflatten
from fade_flower.federation.wire.layer_cache import LayerCache
from fade_flower.federation.wire.messages import RESEND, EvalRequest, read_header, read_tensors
from fade_flower.strategies import Fade

TYPES = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.bool])


@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=4), TYPES), max_size=6))
def test_tensors_come_back_from_one_plain_array_for_each_type(kinds):
    torch.manual_seed(0)
    tensors = {
        str(place): channels_last((9 * torch.randn(shape)).to(dtype))
        for place, (shape, dtype) in enumerate(kinds)
    }
    flat = flatten(tensors)
    torch.testing.assert_close(unflatten(flat), tensors, rtol=0, atol=0)
    assert len(flat.arrays) == len({dtype for _, dtype in kinds})
    sent = sum(array.numpy().nbytes for array in flat.arrays.values())
    assert sent == sum(tensor.nbytes for tensor in tensors.values())


def test_a_large_model_travels_in_several_arrays():
    tensors = {str(place): torch.full((2**20,), float(place)) for place in range(5)}
    flat = flatten(tensors)
    assert [array.shape for array in flat.arrays.values()] == [(2**21,), (2**21,), (2**20,)]
    torch.testing.assert_close(unflatten(flat), tensors)


def test_a_narrowed_sum_has_the_same_mean():
    sums = {"w": Sum.of(torch.tensor([3e38]), 1)}
    add_into(sums, {"w": Sum.of(torch.tensor([1e38]), 3)})
    narrowed = sums["w"].narrowed()
    assert (narrowed.values.dtype, narrowed.weight) == (torch.float32, 4)
    assert narrowed.mean(torch.float32).item() == pytest.approx(1.5e38)


def test_jobs_are_dealt_by_their_cost():
    costs = {name: Cost(flops, 0) for name, flops in zip("abcde", (1, 7, 2, 3, 1), strict=True)}
    assert deal(list(costs), [10, 20], costs) == {10: ["b"], 20: ["d", "c", "a", "e"]}


class TestLayersThatNodesHold:
    """Every client trains the last module, so the prefix never changes."""

    SETTINGS = (("budgets", "cuts=conv2"), ("num-server-rounds", 3))

    @pytest.fixture(autouse=True)
    def _last_module(self, monkeypatch):
        monkeypatch.setattr(Fade, "choose_module", lambda self, number, client, own: own[-1])

    def run(self, out, before=lambda: None):
        seen = []

        def spy(app, message, context):
            if message.metadata.message_type != "train":
                return app(message, context)
            before()
            has_prefix = bool(read_tensors(message.content, "prefix"))
            reply = app(message, context)
            seen.append("asked again" if RESEND in reply.content else has_prefix)
            return reply

        return checkpoint(train(out, dict(self.SETTINGS), through=spy)), seen

    @pytest.mark.slow
    def test_travel_once_and_again_to_a_process_that_lacks_them(self, monkeypatch):
        kept, seen = self.run("a")
        assert seen == [True, True, False, False, False, False]
        forgotten, seen = self.run(
            "b", lambda: monkeypatch.setattr(node_train, "LAYER_CACHE", LayerCache())
        )
        assert seen == [True, True, *["asked again", "asked again", True, True] * 2]
        assert kept == forgotten

    def test_are_not_taken_for_those_of_another_round(self):
        layer_cache, old = LayerCache(), {"w": torch.ones(1)}
        layer_cache.complete(old, {"w": "first"})
        assert layer_cache.complete({}, {"w": "second"}) is None
        assert layer_cache.complete({}, {"w": "first"}) == old


@pytest.mark.slow
def test_the_test_is_shared_out_and_any_share_gives_the_same_score(learnt_run):
    given = {"start-weights": str(learnt_run), "test-samples": 350, "epsilon": 0.05}
    given |= {"num-server-rounds": 1, "learning-rate": 0.001}
    shares = []

    def second_fails(app, message, context):
        if message.metadata.message_type == "evaluate":
            shares.append(read_header(message.content, EvalRequest).starts)
            assert context.node_config["partition-id"] != 1
        return app(message, context)

    def all_fail(app, message, context):
        assert message.metadata.message_type != "evaluate"
        return app(message, context)

    spread = summary(train("a", given, nodes=3, through=second_fails))
    assert shares == [[0], [100], [200]]  # The server scores the last block, which is alone.
    assert spread["samples"] == 350
    assert 0.1 < spread["robust_accuracy"] < spread["clean_accuracy"]
    assert spread == summary(train("b", given, through=all_fail))


class TestSavingAside:
    def test_the_next_round_trains_meanwhile(self, monkeypatch):
        second, save, overlapped = threading.Event(), RunFolder.save_round, []

        def slow(self, line, *tensors):
            overlapped.append(second.wait(60))
            save(self, line, *tensors)

        def spy(app, message, context):
            if message.metadata.group_id == "2":
                second.set()
            return app(message, context)

        monkeypatch.setattr(RunFolder, "save_round", slow)
        assert [line["round"] for line in metrics(train("a", through=spy))] == [1, 2]
        assert overlapped == [True, True]

    @pytest.mark.slow
    def test_but_not_where_clients_keep_state(self):
        done = []

        def spy(app, message, context):
            if message.metadata.group_id == "2":
                done.append(RunFolder("a").rounds_done())
            return app(message, context)

        train("a", {"strategy": "fedbn"}, through=spy)
        assert set(done) == {1}

    @pytest.mark.parametrize("failing", [1, 2])
    def test_a_failed_save_fails_the_run(self, monkeypatch, failing):
        save = RunFolder.save_round

        def full(self, line, *tensors):
            if line["round"] == failing:
                raise OSError("No space left on device")
            save(self, line, *tensors)

        monkeypatch.setattr(RunFolder, "save_round", full)
        with pytest.raises(OSError, match="No space"):
            train("a")
        assert (summary("a")["status"], RunFolder(Path("a")).rounds_done()) == (
            "failed",
            failing - 1,
        )


def test_threads_read_arrays_side_by_side():
    def read(depth):
        return read(depth - 1) if depth else {decode(sent)["a"].item() for _ in range(500)}

    def let_the_other_run(*_):
        time.sleep(1e-5)

    sent, thresholds = encode({"a": torch.tensor([7.0])}), gc.get_threshold()
    gc.callbacks.append(let_the_other_run)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(read, [0, 20])) == [{7}, {7}]
    finally:
        gc.callbacks.remove(let_the_other_run)
        gc.set_threshold(*thresholds)
