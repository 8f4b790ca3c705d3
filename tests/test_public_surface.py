"""What a release has offered stays. `public-surface.txt` lists it, and only ever gains lines."""

import inspect
import re
from operator import attrgetter

import typer
from helpers import ROOT

import fade_flower
from fade_flower import parts, strategies
from fade_flower.cli.main import app
from fade_flower.settings import schema
from fade_flower.strategies.choice import SHIPPED
from fade_flower.training.objectives import OBJECTIVES

METHODS = ("prepare", "candidates", "cohort", "choose_module", "combine", "conclude", "random")
METHODS += ("choose_steps", "choose_objective_options", "choose_weight", "log_round")
PART_METHODS = "Objective.loss Attack.perturb Trainee.predict Trainee.attack"
PART_METHODS += " Ball.start Ball.direction Ball.project"
CHOICES = {
    "strategy": schema.STRATEGIES,
    "aggregation": schema.AGGREGATIONS,
    "norm-sharing": schema.NORM_SHARINGS,
    "attack-on": schema.ATTACKED,
    "module-loss": schema.MODULE_LOSSES,
    "dataset": schema.DATASETS,
    "split": schema.SPLITS,
    "model": schema.MODELS,
    "norm": schema.NORMS,
    "device": schema.DEVICES,
    "fleet-file": schema.FLEETS,
    "allocation": schema.ALLOCATIONS,
    "objective": schema.OBJECTIVES,
    "attack": schema.ATTACKS,
    "compression": schema.COMPRESSIONS,
    "encryption": schema.ENCRYPTIONS,
    "threat": schema.THREATS,
    "optimizer": schema.OPTIMIZERS,
    "learning-rate-schedule": schema.SCHEDULES,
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


def test_the_manual_names_every_command_and_flag():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for line in commands("fade", typer.main.get_command(app)):
        command, _, word = line.rpartition(" ")
        assert command in manual
        assert not word.startswith("--") or re.search(
            f"--(no-)?{word[2:].removeprefix('no-')}", manual
        )


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, path, anchor)
