import json

import pytest

from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.choices import STRATEGIES
from fade_flower.federation.settings.pretrained import CONVOLUTIONAL, TRANSFORMER, recipe_in_use
from fade_flower.federation.settings.schema import DEFAULTS, edited

RESNET = {"model": "timm:resnet18.a1_in1k", "dataset": "cifar10", "recipe": "multi-step"}


def written(**given):
    return Settings.read(RESNET | {k.replace("_", "-"): v for k, v in given.items()}).written()


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        ("timm:resnet18.a1_in1k", CONVOLUTIONAL),
        (" TIMM:convnext_tiny", CONVOLUTIONAL),
        ("timm:resnet50.dino", CONVOLUTIONAL),
        ("hf:facebook/dinov3-convnext-tiny-pretrain-lvd1689m", CONVOLUTIONAL),
        ("torchvision:swin_t", TRANSFORMER),
        ("hf:google/vit-base-patch16-224", TRANSFORMER),
    ],
)
def test_what_is_left_alone_takes_the_recipe(model, recipe):
    assert recipe_in_use(written(model=model)) == recipe


def test_a_folder_is_judged_by_its_config_and_not_by_its_name(tmp_path):
    (folder := tmp_path / "my-vit").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet"}))
    assert written(model=f"hf:{folder}")["learning-rate"] == CONVOLUTIONAL["learning-rate"]


def test_explicit_settings_win_even_where_they_are_the_usual_defaults():
    made = written(strategy="fade", batch_size=50, augment=False)
    assert (made["strategy"], made["batch-size"], made["augment"]) == ("fade", 50, False)
    assert recipe_in_use(made).keys() == CONVOLUTIONAL.keys() - {
        "strategy",
        "batch-size",
        "augment",
    }


def test_an_app_folders_untouched_defaults_are_left_alone():
    assert Settings.read(edited(DEFAULTS | RESNET)).written() == written()


@pytest.mark.parametrize("change", [{"model": "resnet18"}, {"pretrained": "false"}])
def test_other_models_keep_the_usual_defaults(change):
    made = written(**change)
    usual = Settings.read({"recipe": "multi-step"}).written()
    assert {key: made[key] for key in CONVOLUTIONAL} == {key: usual[key] for key in CONVOLUTIONAL}


def test_digits_are_not_mirrored():
    assert not Settings.read(RESNET | {"dataset": "mnist"}).augments


@pytest.mark.parametrize("change", [{"optimizer": "sgd"}, {"strategy": "feddynat"}])
def test_sgd_is_not_given_the_rate_of_adamw(change):
    assert written(**change)["learning-rate"] == 0.07


@pytest.mark.parametrize(
    ("change", "rate"), [({"optimizer": "adamw"}, 1e-3), ({"trainable": "lora"}, 3e-3)]
)
def test_plain_adamw_is_not_given_a_relative_rate(change, rate):
    made = written(**change)
    assert (made["optimizer"], made["learning-rate"]) == ("adamw", rate)


@pytest.mark.parametrize(
    "change",
    [
        *({"strategy": name} for name in STRATEGIES),
        {"aggregation": "fednova"},
        {"allocation": "per-device", "fleet_file": "mixed"},
        {"learning_rate_decay": 0.2},
        {"epsilon_ramp": 1},
        {"attack_on": "features"},
        {"feature_epsilon": 0.1},
        {"head_decay": 0.1},
    ],
    ids=str,
)
def test_the_recipe_clashes_with_no_choice_and_survives_being_stored(change):
    made = written(**change)
    assert Settings.read(made).written() == made


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("google-bert/bert-base-uncased", {}, ("adamw", 0.0001, 100)),
        ("distilbert/distilbert-base-uncased", {"trainable": "lora"}, ("adamw", 0.001, 10)),
        ("sentence-transformers/all-MiniLM-L6-v2", {}, ("sgd", 0.03, 30)),
        ("sentence-transformers/all-MiniLM-L6-v2", {"optimizer": "adamw"}, ("adamw", 0.001, 1)),
    ],
)
def test_an_encoder_takes_the_rates_of_its_kind_only_with_their_optimiser(name, given, expected):
    settings = Settings.read({"model": f"hf:{name}", "dataset": "table"} | given)
    assert (settings.optimizer, settings.learning_rate, settings.classifier_rate) == expected
