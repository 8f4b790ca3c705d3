"""From the arguments of `strategy` to the settings of a run."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from flwr.serverapp.strategy import Strategy

from fade_flower.core.library.recipe import Recipe, check_usual_names
from fade_flower.core.options.choices import Held
from fade_flower.core.options.sources import with_plain_keys
from fade_flower.errors import FadeError
from fade_flower.federation.settings import presets, topics
from fade_flower.federation.settings.schema import FIELDS
from fade_flower.federation.strategies.choice import SHIPPED


def _keys(*kinds: type) -> set[str]:
    return {name.replace("_", "-") for kind in kinds for name in kind.model_fields}  # type: ignore[attr-defined]


OF_THE_RECIPE = _keys(Recipe)
TAKEN = OF_THE_RECIPE | _keys(topics.Averaging, topics.Traffic) | {"strategy-options", "head"}
TAKEN |= {"budgets", "num-clients", "clients-per-round"}
TAKEN |= {"round-deadline", "min-replies", "max-samples", "update-bound"}
REFUSED = (
    (_keys(topics.Privacy), "privacy needs a run folder for its ledger, and a fleet's keys"),
    (_keys(topics.Data, topics.Model), "here the app makes its own model and data"),
    (_keys(topics.Evaluation) | {"collapse-guard"}, "here the app validates, by evaluate_fn"),
    ({"num-server-rounds", "client-timeout"}, "here `start` takes num_rounds and a timeout"),
    (FIELDS.keys(), "it needs a run of fade-flower's own app"),
)
NEED_A_RUN = {
    "fedprophet": "validates each module on the server's images",
    "fedmkd": "distils on the server's images",
}
# The nodes hold the data. Each round's model goes back to the app, so each needs its BatchNorm.
FIXED = {"dataset": "folder", "evaluate-every": 1}


def given_to(
    method: str | Strategy, recipe: Recipe, keywords: Mapping[str, object]
) -> dict[str, object]:
    """Return the settings, not yet checked, or raise FadeError for one that needs a run."""
    own = with_plain_keys(keywords, "strategy")
    check_usual_names(own)
    for key in sorted(own.keys() & FIELDS.keys() - TAKEN):
        reason = next(reason for keys, reason in REFUSED if key in keys)
        raise FadeError(f"{key}: {reason}. Leave it out, or use `fade run`.")
    recipe = Recipe(**recipe.given | {key: own.pop(key) for key in own.keys() & OF_THE_RECIPE})
    # The attack keeps the recipe's steps: a single one would need a run's guard against collapse.
    given = {"budgets": "full", "attack-steps": recipe.attack_steps, **recipe.given, **own, **FIXED}
    for key, name in recipe.given.items():
        given |= _by_name(key, name) if isinstance(name, Held) else {}
    given |= {"strategy": method} if isinstance(method, str) else _named(method)
    if reason := NEED_A_RUN.get(name := presets.preset_name(given), ""):
        raise FadeError(f"strategy: {name} {reason}, which only a run has. Use `fade run`.")
    return given


def _named(method: Strategy) -> dict[str, object]:
    if not isinstance(method, Strategy):
        raise FadeError(
            "strategy: give a name such as 'fade-auto', or an instance of a strategy. A client's "
            "Method goes into the recipe, as its objective."
        )
    for shipped in (name for name, kind in SHIPPED.items() if type(method) is kind):
        return {"strategy": shipped}
    return {"strategy": str(Held.of(method)), "parent-strategy": presets.inherited_by(type(method))}


def _by_name(key: str, name: Held) -> dict[str, object]:
    """Return the settings from which a node can make the object again."""
    thing = name.thing
    if key == "optimizer" and vars(thing):
        raise FadeError("optimizer: the nodes make their own, so it can take no arguments here.")
    if is_dataclass(thing):
        options = {each.name: getattr(thing, each.name) for each in fields(thing) if each.init}
    elif options := vars(thing):
        raise FadeError(
            f"{key}: the nodes must make a {type(thing).__name__} of their own. Make it a "
            f"dataclass, or give {key}={str(name)!r} with its arguments in {key}_options."
        )
    return with_plain_keys({f"{key}-options": options} if options else {}, "Recipe") | {
        key: str(name)
    }
