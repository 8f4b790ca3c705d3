"""From a setting that names a class, and the setting with its options, to an object."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from fade_flower.core.options import as_json
from fade_flower.core.options.own_code import import_own, with_place
from fade_flower.errors import FadeError, unknown_choice

T = TypeVar("T")


class Held(str):
    """Names an object that a program has given in place of a name. It cannot travel."""

    thing: object

    @classmethod
    def of(cls, thing: object) -> "Held":
        name = cls(f"{type(thing).__module__}:{type(thing).__name__}")
        name.thing = thing
        return name


class Choice(NamedTuple):
    """Holds a shipped name or `package.module:Class`, and its arguments as JSON. It can travel."""

    name: str
    options: str = "{}"

    def with_options(self, more: Mapping[str, object]) -> "Choice":
        named = {str(key).replace("-", "_"): value for key, value in more.items()}
        return Choice(self.name, as_json.written(as_json.read(self.options) | named))

    def build(self, setting: str, shipped: Mapping[str, type[T]], base: type[T]) -> T:
        return build(setting, self.name, as_json.read(self.options), shipped, base)


def build(
    setting: str, name: str, options: dict[str, Any], shipped: Mapping[str, type[T]], base: type[T]
) -> T:
    if isinstance(name, Held) and isinstance(name.thing, base):
        return copy.copy(name.thing)  # As on a node, what it sets on itself lasts for one round.
    kind = shipped.get(name) or import_own(setting, name, "class")
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise FadeError(f"{setting}: {name} is no subclass of {base.__name__}.")
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise FadeError(f"{setting}: {name} lacks the method {missing[0]}.")
    accepted = _parameters(kind)
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        for option in sorted(options.keys() - accepted.keys()):
            reason = unknown_choice(option, accepted) if accepted else f"{name} takes none"
            raise FadeError(f"{setting}-options: {reason}.")
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise FadeError(f"{setting}-options: {first['loc'][0]}: {first['msg']}.") from None
    except Exception as error:
        reason = with_place(error, name.partition(":")[0])
        raise FadeError(f"{setting}-options: {name} cannot be made with them: {reason}") from None


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Return the parameters of the class's constructor.

    A subclass with a constructor of its own still inherits a pydantic parent's signature.
    """
    owner = next(each for each in kind.__mro__ if "__init__" in vars(each))
    if hasattr(owner, "__signature__") and "__signature__" not in vars(owner):
        return dict(list(inspect.signature(vars(owner)["__init__"]).parameters.items())[1:])
    return dict(inspect.signature(kind).parameters)
