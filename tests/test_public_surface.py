"""What a release has offered stays. `public-surface.txt` lists it, and only ever gains lines."""

import inspect
from operator import attrgetter

import typer
from helpers import ROOT

import fade_flower
from fade_flower import parts, strategies
from fade_flower.cli.main import app
from fade_flower.settings import choices, schema
from fade_flower.strategies.choice import SHIPPED
from fade_flower.training.objectives import OBJECTIVES

METHODS = ("prepare", "candidates", "cohort", "choose_module", "combine", "conclude", "random")
METHODS += ("choose_steps", "choose_objective_options", "choose_weight", "log_round")
PART_METHODS = "Objective.loss Attack.perturb Trainee.predict Trainee.attack Trainee.ascend"
PART_METHODS += " Ball.start Ball.direction Ball.project"
CHOICES = {
    "strategy": choices.STRATEGIES,
    "aggregation": choices.AGGREGATIONS,
    "norm-sharing": choices.NORM_SHARINGS,
    "attack-on": choices.ATTACKED,
    "module-loss": choices.MODULE_LOSSES,
    "dataset": choices.DATASETS,
    "split": choices.SPLITS,
    "model": choices.MODELS,
    "norm": choices.NORMS,
    "device": choices.DEVICES,
    "fleet-file": choices.FLEETS,
    "allocation": choices.ALLOCATIONS,
    "objective": choices.OBJECTIVES,
    "attack": choices.ATTACKS,
    "compression": choices.COMPRESSIONS,
    "encryption": choices.ENCRYPTIONS,
    "threat": choices.THREATS,
    "optimizer": choices.OPTIMIZERS,
    "learning-rate-schedule": choices.SCHEDULES,
}


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}: {each.name}" + f" at {place}" * (each.kind < each.VAR_POSITIONAL)


def commands(name, command):
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)
    for each in command.params:
        yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts))


def offered():
    yield from (f"fade_flower.{name}" for name in fade_flower.__all__)
    yield from (f"fade_flower.strategies.{name}" for name in strategies.__all__)
    yield from (f"fade_flower.parts.{name}" for name in parts.__all__)
    for name in PART_METHODS.split():
        yield from arguments(name, attrgetter(name)(parts))
    for name in ("run", "load_model", "predict"):
        yield from arguments(f"fade_flower.{name}", getattr(fade_flower, name))
    for name in METHODS:
        yield from arguments(f"Fade.{name}", getattr(strategies.Fade, name))
    yield from commands("fade", typer.main.get_command(app))
    yield from (f"setting {key}" for key in schema.FIELDS)
    yield from (f"setting {key} = {word}" for key, words in CHOICES.items() for word in words)
    for name, kind in (SHIPPED | OBJECTIVES).items():
        yield from (f"option of {name}: {option}" for option in inspect.signature(kind).parameters)


def test_nothing_is_taken_away_and_nothing_is_added_unlisted():
    assert set(offered()) == set((ROOT / "tests/public-surface.txt").read_text().splitlines())
