"""The source of an object in `__main__`, put together from memory, since a notebook has no file."""

import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType


def source_in_main(name: str) -> str:
    """Return its functions, and the functions, constants and imports that those use in turn."""
    known, found, waiting = vars(sys.modules["__main__"]), dict[str, str](), [name]
    while waiting:
        if (word := waiting.pop()) in found or word not in known:
            continue
        thing = known[word]
        home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", "")
        if _is_constant(thing):
            found[word] = f"{word} = {thing!r}\n"
        elif home != "__main__":
            found[word] = f"import {home}\n{getattr(thing, '__name__', word)!r},\n" if home else ""
        else:
            found[word] = "".join(_lines(word, thing))
            waiting += [each for part in _functions(thing) for each in _globals_of(part.__code__)]
            waiting += [each.__name__ for each in getattr(thing, "__mro__", [type(thing)])]
    return "".join(found[word] for word in sorted(found))


def _is_constant(thing: object) -> bool:
    if isinstance(thing, tuple):
        return all(map(_is_constant, thing))
    return type(thing) in (bool, int, float, str)


def _members(thing: object) -> dict[str, object]:
    return dict(getattr(thing, "__dict__", {}))


def _functions(thing: object) -> list[FunctionType]:
    parts = [thing, *_members(thing).values()]
    bare = (getattr(part, "__func__", getattr(part, "fget", part)) for part in parts)
    return [part for part in bare if isinstance(part, FunctionType)]


def _lines(word: str, thing: object) -> Iterator[str]:
    for key, value in _members(thing).items():
        if _is_constant(value) and not key.startswith("__"):
            yield f"{word}[{key!r}] = {value!r}\n"
    for function in _functions(thing):
        with suppress(OSError):  # A bare interpreter keeps no source.
            yield f"if True:\n{textwrap.indent(inspect.getsource(function), ' ')}\n"


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals_of(inner) if isinstance(inner, CodeType) else ()
