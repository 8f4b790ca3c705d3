import pytest
import torch
from helpers import all_in, checkpoint, metrics, start_of, train, weights

from fade_flower.core.hardware import threads_limited_to
from fade_flower.federation.wire.messages import ARRAYS, PREFIX

HALF = {"compression": "float16"}


def test_a_step_far_below_the_spacing_of_float16_arrives(script):
    given = all_in(2, budgets="full", num_server_rounds=1) | HALF
    calls = script(lambda call, name, tensor: tensor + 2**-20 * (1 + 2 * call.job.client))
    after, before = weights(train("a", given)), start_of(given)
    for name in ("conv2.conv.weight", "fc2.linear.weight", "fc2.linear.bias"):
        torch.testing.assert_close(after[name], before[name] + 2**-19, rtol=0, atol=2**-24)
    seen = calls[1, 0].start
    assert seen["conv2.conv.weight"].equal(before["conv2.conv.weight"].half().float())
    assert seen["fc2.linear.bias"].equal(before["fc2.linear.bias"])


@pytest.mark.slow
def test_devices_move_half_the_bytes_and_agree_with_the_simulation():
    def run(name, changes):
        moved = []

        def weigh(app, message, context):
            if is_train := message.metadata.message_type == "train":
                moved.extend(message.content[group].count_bytes() for group in (PREFIX, ARRAYS))
            reply = app(message, context)
            moved.append(reply.content[ARRAYS].count_bytes() if is_train else 0)
            return reply

        with threads_limited_to(1):
            nodes = [{"partition-id": client} for client in range(3)]
            return train(name, given | changes, nodes=nodes, through=weigh), sum(moved)

    given = all_in(3, budgets="2-modules")
    (_, whole), (halved, half) = run("whole", {}), run("half", HALF)
    assert half / whole == pytest.approx(0.5, abs=0.02)
    counted = sum(line["bytes_up"] + line["bytes_down"] for line in metrics(halved))
    assert counted == pytest.approx(half, rel=0.02)
    assert checkpoint(halved) == checkpoint(train("simulated", given | HALF))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"strategy": "fedrolex"}, {"strategy": "fedbn"}, {"aggregation": "median"}]
)
def test_it_changes_a_round_by_no_more_than_rounding(script, changes):
    script(lambda call, name, tensor: tensor + 0.01 * call.job.client)
    given = changes | {"num-server-rounds": 1, "budgets": "cuts=conv3"}
    whole, half = weights(train("a", given)), weights(train("b", given | HALF))
    for name in (name for name in whole if not name.startswith("server@")):
        torch.testing.assert_close(half[name], whole[name], rtol=0, atol=1e-4)
