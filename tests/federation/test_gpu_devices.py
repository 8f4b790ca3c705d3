"""Devices with a GPU. Its few calls about memory are mocked in all tests but one."""

import json
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Message
from helpers import CPU, ROOT, all_in, metrics, summary, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.host import RunHost
from fade_flower.core import memory, runtime_cost
from fade_flower.core.hardware import Gpu, gpu_of
from fade_flower.core.models.architecture import Span
from fade_flower.core.partition.planner import finer_budget
from fade_flower.core.training import engines
from fade_flower.core.training.fast.rewrites import Lowered
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.federation.node import hosting
from fade_flower.federation.wire.messages import HEADER, EvalRequest, TrainRequest, read_header

MIB, GIB, CUDA = 2**20, 2**30, torch.device("cuda", 0)
JETSON, CARD = Gpu(shares_memory=True, bfloat16=True), Gpu(shares_memory=False, bfloat16=False)
ONE = all_in(1, dataset="folder", budgets="full", num_server_rounds=1, device="auto")
ONE |= {"bfloat16-attack": True}


@pytest.fixture
def orin(monkeypatch):
    """8 GiB, of which 5 are available, though all but 120 MiB of those hold the page cache."""
    board = SimpleNamespace(is_integrated=1, total_memory=8 * GIB, available=5 * GIB, caps=[])
    calls = {
        "get_device_properties": lambda device: board,
        "mem_get_info": lambda device: (120 * MIB, board.total_memory),
        "is_bf16_supported": lambda including_emulation: True,
        "memory_reserved": lambda device=None: 2 * MIB,
        "empty_cache": lambda: None,
        "set_per_process_memory_fraction": lambda share, _: board.caps.append(share * 8 * GIB),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: board)
    monkeypatch.setattr(memory, "left_in_cgroups", lambda root: [])
    return board


@pytest.fixture
def run_on(monkeypatch):
    """Runs one device that says this of itself. Returns the run, and the headers that it got."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(said, budget, changes=None):
        headers = []

        def through(app, message, context):
            if kind := {"train": TrainRequest, "evaluate": EvalRequest}.get(
                message.metadata.message_type
            ):
                headers.append(read_header(message.content, kind))
                return app(message, context)
            content = app(message, context).content
            content[HEADER]["json"] = json.dumps(json.loads(content[HEADER]["json"]) | said)
            return Message(content, reply_to=message)

        node = {"partition-id": 0, "data-dir": write_tree("images"), "memory-budget": budget}
        return train("a", ONE | (changes or {}), nodes=[node], through=through), headers

    return run


@pytest.fixture(scope="module")
def experiment():
    return RunExperiment(tiny({"budgets": "2-modules", "bfloat16-attack": True}))


def test_auto_counts_the_page_cache_as_free_only_in_shared_memory(orin):
    assert gpu_of(CUDA) == JETSON
    assert memory.auto_budget(CUDA) == 3840 * MIB
    orin.is_integrated = 0
    assert memory.auto_budget(CUDA) == 90 * MIB


@pytest.mark.parametrize(
    "said",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "FIND was unable to find an engine to execute this computation after trying 0 plans.",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_cudnns_words_for_too_little_memory_are_known(said):
    assert memory.is_out_of_memory(RuntimeError(said))
    assert not memory.is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))


@pytest.mark.parametrize(
    ("is_shared", "budget", "cap"),
    [(1, 100 * MIB, 72 * MIB), (0, 100 * MIB, 102 * MIB), (1, 20 * GIB, 8 * GIB), (1, MIB, 0)],
)
def test_the_allocator_is_capped_for_a_job_and_freed_even_if_it_fails(orin, is_shared, budget, cap):
    orin.is_integrated = is_shared
    with pytest.raises(MemoryError), memory.held_to(budget, CUDA, message=30 * MIB):
        raise MemoryError
    assert orin.caps == [cap, 8 * GIB]


def test_nothing_is_capped_on_a_cpu_or_without_a_budget(orin):
    with memory.held_to(0, CUDA, message=0), memory.held_to(MIB, CPU, message=0):
        assert not orin.caps


def test_auto_leaves_out_what_the_driver_took_for_its_kernels(orin, monkeypatch):
    def load(device):
        orin.available -= GIB

    monkeypatch.setattr(runtime_cost, "taken_by", lambda family: 600 * MIB)
    monkeypatch.setattr(runtime_cost, "_load_kernels", load)
    monkeypatch.setattr(runtime_cost, "MARGIN", 0)
    monkeypatch.setattr(runtime_cost, "MARGIN_A_THREAD", 0)
    monkeypatch.setattr(hosting, "pick_device", lambda setting: CUDA)
    node = SimpleNamespace(node_config={"partition-id": 0, "memory-budget": "auto"})
    node_info = RunHost.of(SimpleNamespace(**vars(node), run_id=1, run_config={})).node_info()
    assert (node_info.gpu, node_info.fixed_bytes, node_info.memory_budget) == (
        JETSON,
        1624 * MIB,
        3 * GIB,
    )


def test_shared_memory_adds_the_message_and_a_gpu_adds_its_blocks(experiment):
    costs, last = experiment.costs, Span(6, 7)
    message = sum(layer.bytes for layer in costs.architecture.layers)
    on_cpu, on_card, shared = (costs.on(g).memory(last, MemoryPlan()) for g in (None, CARD, JETSON))
    assert shared - on_card == pytest.approx(1.04 * message, abs=1)
    assert on_card > on_cpu + 26 * MIB
    on_card, shared = (costs.on(g).evaluation_memory(1, MemoryPlan()) for g in (CARD, JETSON))
    assert shared - on_card == pytest.approx(1.04 * message, abs=1)


def test_the_plan_counts_the_copies_of_an_attack_in_bfloat16():
    # Through the prefix, the attack takes more than the last layer's update.
    costs, last = RunExperiment(tiny({"budgets": "full", "attack-on": "pixels"})).costs, Span(6, 7)
    copies = (sum(layer.bytes for layer in costs.architecture.layers) + 4 * 8 * 28 * 28) / 2
    added = costs.memory(last, MemoryPlan(bfloat16=True)) - costs.memory(last, MemoryPlan())
    assert added == pytest.approx(1.04 * copies, abs=2)


def test_a_budget_in_modules_has_the_same_cuts_on_a_gpu_and_no_cap(experiment):
    usual, own = experiment.plan_of(0), experiment.plan_of(0, gpu=JETSON)
    assert (own.modules, own.limit) == (usual.modules, 0)
    assert [t.bfloat16 for plan in (usual, own) for t in plan.memory_plan.values()] == [0, 0, 1, 1]


def test_after_running_out_a_gpu_gets_a_budget_that_it_can_be_planned_in(experiment):
    failed = experiment.plan_of(0, gpu=JETSON)
    used = max(experiment.memory_of(experiment.job(1, 0, failed, m)) for m in failed.modules)
    budget = finer_budget(failed, used, experiment.costs)
    assert budget < used
    assert experiment.plan_of(0, budget, JETSON).limit == budget


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "changes", "is_lowered"),
    [
        (JETSON, {}, True),
        (CARD, {}, False),
        (JETSON, {"bfloat16-attack": False}, False),
        (JETSON, {"device": "cpu"}, False),
        (None, {}, False),
    ],
)
def test_a_device_attacks_in_bfloat16_if_its_gpu_can(run_on, monkeypatch, gpu, changes, is_lowered):
    calls, forward = [], Lowered.forward
    monkeypatch.setattr(engines, "has_bfloat16", lambda device: False)  # This machine's CPU may.
    monkeypatch.setattr(Lowered, "forward", lambda *given: calls.append(1) or forward(*given))
    run_on({"gpu": gpu and vars(gpu)}, "64MiB", changes)
    assert bool(calls) == is_lowered


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fade", "fedrolex"])
def test_every_job_and_exam_of_a_jetson_is_planned_for_it_and_capped(run_on, monkeypatch, strategy):
    limits, held_to = [], memory.held_to

    def watched(limit, device, *, message):
        limits.append(limit)
        return held_to(limit, device, message=message)

    monkeypatch.setattr(memory, "held_to", watched)
    run, headers = run_on({"gpu": vars(JETSON)}, "30MiB", {"strategy": strategy})
    [[planned]] = [line["memory_bytes"] for line in metrics(run)]
    assert 26 * MIB < planned <= 30 * MIB
    assert {type(header) for header in headers} == {TrainRequest, EvalRequest}
    assert limits == [30 * MIB] * len(headers)


@pytest.mark.slow
def test_a_gpu_on_the_budget_full_is_not_counted_as_over_it(run_on):
    [line] = metrics(run_on({"gpu": vars(JETSON)}, "")[0])
    assert line["budget_bytes"] == line["memory_bytes"] > [26 * MIB]


@pytest.mark.slow
@pytest.mark.usefixtures("any_gpu")
def test_a_device_trains_and_tests_on_its_gpu_under_its_cap():
    node = {"partition-id": 0, "data-dir": write_tree("images"), "memory-budget": "48MiB"}
    result = summary(train("a", ONE | {"device": "cuda"}, nodes=[node]))
    assert result["training_paths"] == ["eager" + "+bfloat16" * gpu_of(CUDA).bfloat16]
    assert 26 * MIB < result["costs"]["peak_memory_bytes"] <= 48 * MIB
    assert result["samples"] > 0


@pytest.mark.slow
def test_a_budget_that_only_a_cpu_could_keep_is_refused(run_on):
    with pytest.raises(FadeError, match=r"fits 20MiB on this GPU.*least budget that works is"):
        run_on({"gpu": vars(JETSON)}, "20MiB", {"batch-size": 2})


@pytest.mark.parametrize(
    "said", [{"fixed_bytes": -1}, {"fixed_bytes": 10**400}, {"gpu": {"shares_memory": "\x1b"}}]
)
def test_a_device_that_says_nonsense_of_itself_is_refused(run_on, said):
    with pytest.raises(FadeError, match="its header is wrong"):
        run_on(said, "64MiB")


@pytest.mark.slow
def test_the_log_has_each_devices_own_fixed_cost(run_on, log):
    run_on({"gpu": vars(JETSON), "device": "cuda", "fixed_bytes": 900 * MIB}, "64MiB")
    assert "on its CUDA, with shared memory. Its runtime takes 900MiB" in log.text


@pytest.mark.parametrize(("is_shared", "expected"), [(1, 70), (0, 40)])
def test_the_benchmark_counts_reserved_memory_and_the_hosts_copy(
    orin, monkeypatch, is_shared, expected
):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import memory as benchmark

    orin.is_integrated = is_shared
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 42 * MIB)
    monkeypatch.setattr(benchmark, "status", {"VmRSS": 700 * MIB, "VmHWM": 730 * MIB}.get)
    assert benchmark.peak_of(lambda: None, CUDA)["measured"] == expected * MIB
