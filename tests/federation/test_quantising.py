"""`compression = "int8"` and `"int4"`."""

import pytest
import torch
from helpers import all_in, checkpoint, metrics, start_of, train, weights
from hypothesis import given
from hypothesis import strategies as st

from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.updates.quantising import quantised, restored
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.messages import ARRAYS, HEADER, read_tensors

each_width = pytest.mark.parametrize("bits", [8, 4])


def devices(count):
    return [{"partition-id": n, "state-dir": f"state-{n}"} for n in range(count)]


def test_four_bits_by_hand():
    # The largest, 7.5 * 0.125 / (1 + 2^-7), makes a step of 0.125.
    packed = quantised(torch.tensor([[0.9375 / (1 + 2**-7), -0.3], [0.06, 0.07]]), 4)
    assert (packed.shape, packed.dtype) == ((1, 2 + 64), torch.uint8)
    assert packed[0, :2].clone().view(torch.bfloat16).item() == 0.125
    assert (packed[0, 3] >> 4).item() in (5, 6)  # -0.3 is 5.1 steps above the least.


@each_width
@given(size=st.integers(1, 400), exponent=st.integers(-30, 30))
def test_a_value_moves_by_at_most_half_a_step_of_its_block(bits, size, exponent):
    tensor = torch.randn(size, 1, generator=torch.Generator().manual_seed(size)) * 10.0**exponent
    errors = (restored(quantised(tensor, bits), tensor) - tensor).abs()
    for error, block in zip(errors.split(128), tensor.split(128), strict=True):
        assert error.max() <= 0.51 * block.abs().max() / (2 ** (bits - 1) - 1)


@each_width
def test_rounding_has_no_bias_and_the_variance_of_rounding_to_the_nearest(bits):
    row = torch.cat([torch.ones(1), torch.linspace(-1, 1, 127) / 2**bits])
    many, step = row.repeat(10_000, 1), 2 / (2**bits - 1)
    errors = restored(quantised(many, bits), many) - row
    assert errors.mean(0).abs().max() < 0.015 * step  # Five standard errors.
    assert errors.var().item() == pytest.approx(step**2 / 12, rel=0.03)


def test_zeros_stay_zeros_and_a_nan_stays_one():
    assert not restored(quantised(zeros := torch.zeros(3, 50), 4), zeros).any()
    assert restored(quantised(zeros / 0, 8), zeros).isnan().all()


@each_width
def test_a_step_far_below_the_codes_spacing_arrives(script, bits):
    given = all_in(2, budgets="full", num_server_rounds=1, compression=f"int{bits}")
    script(lambda call, name, tensor: tensor + 2**-14)
    change = weights(train("a", given))["fc1.linear.weight"] - start_of(given)["fc1.linear.weight"]
    assert change.mean().item() == pytest.approx(2**-14, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "share"), [(8, 130 / 512), (4, 66 / 512)])
@pytest.mark.parametrize("has_base", [False, True])
def test_devices_move_what_is_counted_and_agree_with_the_simulation(bits, share, has_base):
    moved = []

    def weigh(app, message, context):
        sent = sum(each.count_bytes() for each in message.content.array_records.values())
        reply = app(message, context)
        if message.metadata.message_type == "train":
            moved.append(sent + reply.content[ARRAYS].count_bytes())
        return reply

    def counted(run):
        return sum(line["bytes_up"] + line["bytes_down"] for line in metrics(run))

    plain = all_in(3, budgets="2-modules", model="cnn7", local_steps=1, attack_steps=1)
    whole = train("whole", plain)
    given = plain | {"compression": f"int{bits}"} | {"start-weights": str(whole) * has_base}
    with threads_limited_to(1):
        run = train("run", given, nodes=devices(3), through=weigh)
    assert counted(run) == pytest.approx(sum(moved), rel=0.04)
    assert has_base or counted(run) / counted(whole) == pytest.approx(share, abs=0.01)
    assert checkpoint(run) == checkpoint(simulated := train("simulated", given))
    assert counted(run) == counted(simulated)


@pytest.mark.slow
def test_from_trained_weights_only_their_change_is_rounded(script):
    given = all_in(1, budgets="full", num_server_rounds=2, compression="int4")
    start = weights(first := train("first", given))["fc1.linear.weight"]
    calls = script(lambda call, name, tensor: tensor + 0.001)
    train("run", given | {"start-weights": str(first)})
    for number in (1, 2):
        error = calls[number, 0].start["fc1.linear.weight"] - start - 0.001 * (number - 1)
        assert error.abs().max() < start.abs().max() / 200  # Without a base, up to a 15th.


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "fade-plus", "budgets": "25%:full, 75%:3MiB"},
        {"strategy": "fedrolex", "evaluate-every": 1},
        {"strategy": "flwr.serverapp.strategy:FedAdam", "budgets": "full"},
    ],
)
def test_it_resumes_exactly(changes):
    start = train("start", {"num-server-rounds": 1})
    given = changes | {"compression": "int4", "schedule-rounds": 2, "start-weights": str(start)}
    train("run", given | {"num-server-rounds": 1})
    run, unbroken = train("run", given | {"resume": True}), train("unbroken", given, nodes=1)
    assert checkpoint(run) == checkpoint(unbroken)
    assert metrics(run)[-1]["bytes_down"] == metrics(unbroken)[-1]["bytes_down"]


@pytest.mark.parametrize(
    ("harm", "reason"),
    [(lambda t: t[1:], "has not the size"), (lambda t: t | 255, "is not finite")],
)
def test_a_devices_wrong_codes_are_dropped(harm, reason, log):
    def through(app, message, context):
        reply = app(message, context)
        if ARRAYS in reply.content and context.node_config["partition-id"] == 0:
            tensors = read_tensors(reply.content, ARRAYS)
            flat = flatten({n: harm(t) if t.ndim == 2 else t for n, t in tensors.items()})
            reply.content[ARRAYS].update(flat.arrays)
            reply.content[HEADER][ARRAYS] = flat.layout
        return reply

    given = all_in(2, budgets="full", num_server_rounds=1, compression="int8")
    assert metrics(train("run", given, nodes=devices(2), through=through))[0]["clients"] == [1]
    assert reason in log.text
