"""A subclass of a shipped strategy is that strategy, but for what it overrides."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, assert_all, checkpoint, metrics, random_images, train, weights

from fade_flower import FadeError, strategies
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.resuming import new_settings
from fade_flower.federation.strategies.choice import SHIPPED, strategy_of

SOURCE = """
from dataclasses import dataclass
from fade_flower.strategies import *

class Logged(Fade):
    def log_round(self, metrics):
        open("log", "a").write("x")

class First(Fade):
    def choose_module(self, server_round, client, modules):
        return modules[0]

class Fixed(FadeAuto):
    def cohort(self, server_round):
        return [0, 2]

class Weighted(HeteroFL):
    def choose_weight(self, server_round, client):
        return client

@dataclass
class Lucky(SFAT):
    luck: float = 0
"""
SOURCE += "".join(f"class My{kind.__name__}({kind.__name__}): pass\n" for kind in SHIPPED.values())
NAMING = {"strategy", "parent-strategy"}
SHORT = {"num-clients": 3, "clients-per-round": 3, "budgets": "50%:full, 50%:2-modules"}
SHORT |= {"dataset": "folder", "data-dir": "few.npz", "local-steps": 1, "attack-steps": 1}
SHORT |= {"batch-size": 32, "model": "cnn7-small", "image-size": 16}


@pytest.fixture(autouse=True)
def _files():
    Path("mine.py").write_text(SOURCE)
    np.savez("few", x=random_images(80, (16, 16, 1)), y=np.arange(80) % 3)


def unnamed(settings):
    return {key: value for key, value in settings.written().items() if key not in NAMING}


@pytest.mark.parametrize("model", ["cnn7", "timm:resnet18"])
@pytest.mark.parametrize("name", SHIPPED)
def test_it_is_public_and_passes_its_settings_on(name, model):
    kind = SHIPPED[name].__name__
    assert kind in strategies.__all__
    own, shipped = (new_settings({"strategy": n, "model": model}) for n in (f"mine:My{kind}", name))
    assert (unnamed(own), type(own.task)) == (unnamed(shipped), type(shipped.task))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.lengthy] * (n != "heterofl")) for n in SHIPPED]
)
def test_a_subclass_that_adds_nothing_gives_the_same_weights(name):
    own = train("own", SHORT | {"strategy": f"mine:My{SHIPPED[name].__name__}"})
    assert checkpoint(own) == checkpoint(train("shipped", SHORT | {"strategy": name}))


def test_fade_auto_deals_modules_to_a_subclasss_own_cohort(script):
    script(lambda call, name, tensor: tensor)
    given = {"strategy": "mine:Fixed", "budgets": "2-modules", "num-server-rounds": 1}
    [line] = metrics(train("run", SHORT | given))
    assert (line["clients"], len(set(line["module_starts"]))) == ([0, 2], 2)


def test_heterofl_averages_by_a_subclasss_own_weights(script):
    script(lambda call, name, tensor: tensor * 0 + call.job.client)
    run = train("run", SHORT | {"strategy": "mine:Weighted", "budgets": "full"})
    assert_all(weights(run)["conv2.conv.weight"], (0 * 0 + 1 * 1 + 2 * 2) / 3)


def test_a_dataclass_may_add_options_to_its_parents():
    given = {"strategy": "mine:Lucky", "strategy-options": "luck = 1, top_share = 0.5"}
    made = strategy_of(new_settings(given))
    assert (made.luck, made.top_share, made.alpha) == (1, 0.5, 1 / 6)


@pytest.mark.parametrize("name", ["mine:Logged", "mine:First"])
def test_a_subclass_of_fade_is_fade_whatever_the_default(name):
    plain = new_settings({"strategy": "fade"})
    assert unnamed(new_settings(merged({"strategy": name}))) == unnamed(plain)


@pytest.mark.slow
def test_a_class_that_only_logs_trains_as_the_config_beside_it():
    given = merged(TINY, SHORT, "fade-auto", {"strategy": "mine:Logged"})
    logged = train("logged", given)
    assert checkpoint(logged) == checkpoint(train("auto", SHORT | {"strategy": "fade-auto"}))
    assert Path("log").read_text() == "xx"
    again = new_settings(merged(logged / "config.toml"))
    assert again == RunFolder(logged).read_settings()


@pytest.mark.parametrize(
    ("config", "name", "parent"),
    [
        ("fade-auto", "mine:First", "FadeAuto"),
        ("heterofl", "mine:Logged", "HeteroFL"),
        ("fedprox", "flwr.serverapp.strategy:FedAdam", "FedProx"),
    ],
)
def test_a_config_that_a_class_would_leave_nothing_of_is_refused(config, name, parent):
    with pytest.raises(FadeError, match=f"{name} does not extend {parent}"):
        merged(config, {"strategy": name})


def test_a_method_of_ones_own_replaces_the_strategy_among_other_settings():
    Path("base.toml").write_text("strategy = 'fade-auto'\nseed = 3")
    settings = new_settings(merged("base.toml", {"strategy": "mine:First"}))
    assert unnamed(settings) == unnamed(new_settings({"strategy": "fade", "seed": 3}))
