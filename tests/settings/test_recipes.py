"""Which recipe a run follows, and what that fills in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.runs.migrations import migrated_settings
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.choices import RECIPES, STRATEGIES
from fade_flower.federation.settings.schema import DEFAULTS, edited

RESNET, VIT = "timm:resnet18.a1_in1k", "timm:vit_tiny_patch16_224"
TEXT = {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "dataset": "table"}


def written(given, *keys):
    return tuple(map(Settings.read(given).written().get, keys))


@pytest.mark.parametrize(
    ("given", "recipe"),
    [
        ({}, "one-step"),
        ({"strategy": "fade-plus", "num-server-rounds": "120", "batch-size": 64}, "one-step"),
        ({"strategy": "fedavg", "server-optimizer": " Adam"}, "one-step"),
        ({"num-server-rounds": 2, "schedule-rounds": 500}, "one-step"),
        ({"model": RESNET, "num-server-rounds": 60}, "one-step"),
        ({"local-epochs": 0, "allocation": "none", "optimizer": "auto"}, "one-step"),
        ({"num-server-rounds": 119}, "multi-step"),
        ({"strategy": "fedavg"}, "multi-step"),
        ({"learning-rate": 0.07}, "multi-step"),
        ({"local-steps": 1}, "multi-step"),
        ({"aggregation": "median"}, "multi-step"),
        ({"model": RESNET, "trainable": "lora"}, "multi-step"),
        ({"server-learning-rate": 0.05, "proximal-mu": "auto", "round-time": 0.0}, "one-step"),
        ({"dp-epsilon": 8}, "multi-step"),
        (TEXT, "multi-step"),
    ],
    ids=str,
)
def test_the_recipe_that_a_run_follows(given, recipe):
    settings = Settings.read(given)
    assert (settings.recipe, settings.sharing.has_adaptive_server) == (recipe, recipe == "one-step")


@pytest.mark.parametrize("model", ["cnn7-small", RESNET, VIT])
def test_one_step_leaves_the_clients_without_state(model):
    settings = Settings.read({"model": model})
    assert (settings.local_steps.most, settings.momentum) == (1, 0)
    assert "adamw" not in settings.optimizer


def test_the_textbook_recipe_is_what_a_stored_run_had():
    keys = "num-server-rounds", "local-steps", "batch-size", "learning-rate", "attack-steps"
    stored = dict(zip(keys, (60, 4, 50, 0.07, 10), strict=True)) | {"momentum": 0.9}
    assert Settings.read(migrated_settings(stored, 3)) == Settings.read(
        {"recipe": "textbook", "hold-out": "position"}
    )


@pytest.mark.parametrize(("rate", "clip"), [(2, 1), (0.25, 1), (0.125, 2), (0.01, 25)])
def test_a_lower_rate_is_clipped_less(rate, clip):
    assert Settings.read({"learning-rate": rate}).gradient_clip == clip


@pytest.mark.parametrize(
    ("given", "rate"),
    [({"gradient-clip": 0}, 0.07), ({"gradient-clip": 2}, 0.125), ({"proximal-mu": 2}, 0.07)],
)
def test_the_high_rate_needs_its_clip(given, rate):
    assert Settings.read(given).learning_rate == rate


def test_the_former_defaults_in_an_older_app_folder_count_as_left_alone():
    older = {"model": VIT, "learning-rate": 0.07, "local-steps": 4, "batch-size": 64}
    assert edited(older) == {"model": VIT, "batch-size": 64}
    assert edited(older | {"recipe": "auto"}) == older


@pytest.mark.parametrize(
    ("given", "attack"),
    [
        ({}, (1, 4, True)),
        ({"evaluate-every": 0}, (1, 4, False)),
        ({"evaluate-beside": True}, (1, 4, False)),
        ({"round-time": "0.0"}, (1, 4, True)),
        ({"strategy": "fedmkd", "attack-on": "pixels"}, (3, 0, False)),
        ({"epsilon": 0}, (1, 4, False)),
        ({"strategy": "fade"}, (3, 0, False)),
        ({"objective": "trades"}, (3, 0, False)),
        ({"attack-steps": 5}, (5, 0, False)),
        ({"attack-step-size": "2/255"}, (10, 0, False)),
        ({"attack": "n-fgsm"}, (1, 0, False)),
    ],
    ids=str,
)
def test_the_attack_that_is_left_alone(given, attack):
    assert written(given, "attack-steps", "final-attack-steps", "collapse-guard") == attack


@pytest.mark.parametrize("key", ["recipe", "server-optimizer", "num-server-rounds", "local-steps"])
def test_a_wrong_value_is_named(key):
    with pytest.raises(FadeError, match=f"^{key}: "):
        Settings.read({key: "many"})


@given(
    st.sampled_from(STRATEGIES),
    st.sampled_from(["auto", *RECIPES]),
    st.sampled_from([{}, {"model": RESNET}, {"model": VIT, "trainable": "lora"}]),
    st.sampled_from([{}, {"server-optimizer": "adam"}, {"server-optimizer": "sgd"}]),
    st.sampled_from([{}, {"epsilon-delay": 0.8}, {"learning-rate-schedule": "cosine"}]),
)
def test_a_recipe_clashes_with_no_choice_and_survives_being_stored(strategy, recipe, a, b, c):
    choices = {"strategy": strategy, "recipe": recipe} | a | b | c
    made = Settings.read(choices).written()
    assert Settings.read(made).written() == made
    assert Settings.read(edited(DEFAULTS | choices)).written() == made


def test_the_presets_go_with_a_baseline():
    little, few = (merged("fade", name) for name in ("little-arithmetic", "few-rounds"))
    assert written(little, "strategy", "local-steps") == ("fade", 1)
    assert written(few, "server-optimizer", "num-server-rounds") == ("sgd", 60)
