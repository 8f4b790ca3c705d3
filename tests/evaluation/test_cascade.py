import json

import numpy as np
import pytest
import torch
from helpers import CPU, all_in, random_images, summary, train, write_tree
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fade_flower.app.launch.display import displayed
from fade_flower.core import memory
from fade_flower.core.data.images import Images
from fade_flower.core.evaluation import eval_set, sizing
from fade_flower.core.evaluation.accuracy import (
    FOOLED_LATER,
    ROBUST,
    ModelUnderTest,
    Pgd,
    judge,
    standard_attack,
)
from fade_flower.core.evaluation.cascade import Cascade
from fade_flower.federation import progress
from fade_flower.federation.server import evaluator, score_requests
from fade_flower.federation.wire.messages import EvalReply, EvalRequest, pack, read_header

RADII = {"linf": 0.02, "l2": 0.06}


def linear_case(seed, classes):
    """Grey images far from black and white, which a linear model has labelled itself."""
    torch.manual_seed(seed)
    pixels, model = 64 + random_images(100, (4, 4), seed) // 2, nn.Linear(16, classes)
    flat = torch.tensor(pixels).flatten(1) / 255
    model.bias.data = -model.weight.data.sum(dim=1) / 2
    images = Images.of(pixels, model(flat).argmax(dim=1).numpy())
    return nn.Sequential(nn.Flatten(), model), images, flat


def verdicts(model, images, attacker, batch=100):
    return judge(ModelUnderTest(model), images, attacker, CPU, batch)


@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from([2, 3, 10]), st.sampled_from(list(RADII)))
def test_it_finds_exactly_the_images_of_a_linear_model_that_can_be_fooled(seed, classes, norm):
    """The worst change of a margin is the radius times the dual norm of its weights."""
    model, images, flat = linear_case(seed, classes)
    weights, logits = model[1].weight.detach(), model(flat).detach()
    reach = (weights - weights[images.labels, None]).norm(1 if norm == "linf" else 2, dim=2)
    worst = logits - logits.amax(dim=1, keepdim=True) + RADII[norm] * reach
    attack = standard_attack(RADII[norm], norm=norm)
    found = verdicts(model, images, Cascade(attack))
    assert found[:, ROBUST].tolist() == (worst <= 0).all(dim=1).tolist()
    under_pgd = verdicts(model, images, Pgd(attack))[:, ROBUST]
    assert (found[:, ROBUST] | found[:, FOOLED_LATER] == under_pgd).all()


@pytest.mark.parametrize("norm", RADII)
def test_it_fools_more_than_pgd_from_within_the_ball_in_any_batch(norm):
    model, images, flat = linear_case(0, 10)
    seen, attacker = [], Cascade(standard_attack(RADII[norm], norm=norm))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().flatten(1)))
    found = verdicts(model, images, attacker)
    assert found[:, FOOLED_LATER].sum() > 5
    distances = torch.cdist(
        torch.cat(seen).double(), flat.double(), p=np.inf if norm == "linf" else 2
    )
    assert distances.amin(dim=1).max() <= RADII[norm] + 1e-6
    assert (verdicts(model, images, attacker, batch=7) == found).all()


def test_on_a_device_the_model_meets_only_a_few_sizes_of_batch():
    model, images, _ = linear_case(0, 10)
    sizes, attacker = set(), Cascade(standard_attack(0.02))
    unpadded = verdicts(model, images, attacker)
    model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    memory.return_freed_memory()
    assert (verdicts(model, images, attacker, batch=20) == unpadded).all()
    assert sizes <= {1, 2, 5, 10, 15, 20}


def test_on_a_device_one_image_does_not_cost_a_quarter_of_a_batch():
    model, images, _ = linear_case(0, 10)
    sizes = set()
    model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    memory.return_freed_memory()
    verdicts(model, images[:1], Pgd(standard_attack(0.02)), batch=100)
    assert max(sizes) == 2


def test_an_image_that_pgd_has_fooled_gets_no_more_steps():
    model, images, _ = linear_case(0, 10)
    calls, attack = [], standard_attack(0.5)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert not verdicts(model, images, Pgd(attack))[:, ROBUST].any()
    under_pgd = len(calls)
    verdicts(model, images, Cascade(attack))
    assert len(calls) == 2 * under_pgd


def test_a_set_that_is_sorted_by_class_starts_with_a_fair_sample():
    images = Images.of(random_images(400, (1, 1)), np.arange(400) // 100)
    in_order = eval_set.in_test_order(images, 100)
    assert sorted(in_order.rows) == list(range(400))
    assert np.bincount(in_order.labels[:100]).min() > 15


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sizing, "FLOPS_A_BLOCK", 1)
    monkeypatch.setattr(score_requests, "LEAST_FLOPS_A_PART", 1)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_TEST_LINES", 0)


def test_a_run_reports_its_progress_and_both_attacks(small_blocks, log, fade):
    run = train("a", all_in(2, budgets="full", num_server_rounds=1, test_samples=18), nodes=1)
    own, lines = summary(run), list(filter(None, map(progress.TEST_LINE.fullmatch, log.messages)))
    assert own["attack"] == "cascade"
    assert (len(lines) > 1, lines[-1]["done"], lines[-1]["total"]) == (True, "18", "18")
    assert f"robust {own['robust_accuracy']:.1%}" in lines[-1]["figures"]
    for flags, key in (((), "robust_accuracy"), (("--restarts", 1), "pgd_accuracy")):
        report = json.loads(fade("evaluate", run, "--json", "--no-checks", *flags)[1])
        assert (report["robust_accuracy"], report["pgd_accuracy"]) == (
            own[key],
            own["pgd_accuracy"],
        )


def test_a_run_whose_validation_set_is_empty_is_still_tested(monkeypatch):
    def only_the_test(data, request):
        return data.test[: 2 * (request.part == "test")]

    monkeypatch.setattr(evaluator, "held_out", only_the_test)
    assert summary(train("a", all_in(2, budgets="full", num_server_rounds=1)))["samples"] == 2


def test_ctrl_c_gives_the_figure_so_far(small_blocks, log, fade, monkeypatch):
    run, blocks = train("a", all_in(2, budgets="full", num_server_rounds=1)), []

    def interrupted(*arguments):
        if len(blocks) == 2:
            raise KeyboardInterrupt
        blocks.append(judge(*arguments))
        return blocks[-1]

    monkeypatch.setattr(eval_set, "judge", interrupted)
    status, printed = fade("evaluate", run, "--json", "--samples", 100)
    report = json.loads(printed)
    assert (status, report["interrupted"], report["samples"]) == (130, True, 12)
    assert report["robust_accuracy"] == np.concatenate(blocks)[:, ROBUST].mean()


def test_ctrl_c_repeats_the_last_figure_of_a_server_in_another_process(capsys):
    def watch():
        with displayed() as display:
            display.show("tested 200/1000  0:40 left  clean 80.0%, robust 55.0% under PGD-20")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        watch()
    assert "on 200 of 1000: clean 80.0%, robust 55.0%" in capsys.readouterr().out


def on_a_device(out, through, epsilon=0.3):
    write_tree("own/train", count=4)
    given = all_in(1, dataset="folder", budgets="full", num_server_rounds=1, test_samples=0)
    nodes = [{"partition-id": 0, "data-dir": write_tree("own/test", count=5, seed=1)[:-5]}]
    return summary(
        train(out, given | {"epsilon": epsilon, "threat": "l2"}, nodes=nodes, through=through)
    )


@pytest.mark.slow
def test_a_device_is_tested_in_parts_which_add_up_and_hide_its_labels(small_blocks, monkeypatch):
    replies = []

    def spy(app, message, context):
        reply = app(message, context)
        if message.metadata.message_type == "evaluate":
            replies.append(read_header(reply.content, EvalReply))
        return reply

    in_parts = on_a_device("a", spy)
    assert [reply.score.samples for reply in replies[1:]] == [6, 6, 3]
    assert not any(reply.by_class for reply in replies)
    monkeypatch.setattr(score_requests, "LEAST_FLOPS_A_PART", 1e12)
    at_once = on_a_device("b", None)
    for key in ("samples", "clean_accuracy", "robust_accuracy", "pgd_accuracy", "warnings"):
        assert in_parts[key] == at_once[key]


def test_a_device_cannot_prolong_a_test_by_claiming_more_images(small_blocks):
    asked = []

    def boasting(app, message, context):
        reply = app(message, context)
        if message.metadata.message_type == "evaluate":
            asked.append(read_header(message.content, EvalRequest).part)
            own = read_header(reply.content, EvalReply)
            reply.content = pack(own.model_copy(update={"held": 2_000_000}))
        return reply

    assert on_a_device("a", boasting, epsilon=0)["samples"] == 15
    assert asked.count("test") == 11
