"""Digests of the user's own Python code, which change only when what it says changes.

They are of syntax trees, by module name. So comments, layout and the folder's place do not count.

A change to a data file, or to a module whose name the code computes, is not seen. In a notebook or
a script, a digest covers functions, classes, numbers and texts, but no lists or other objects.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from fade_flower.app.data.cache import SCANS
from fade_flower.app.main_source import source_in_main
from fade_flower.core.options.own_code import look_in_working_directory

Digests = dict[str, str]
Trees = dict[str, ast.Module]

# A run records their versions instead.
LIBRARIES = {"fade_flower", "fade_flower_assets", "flwr", "numpy", "torch", "torchvision"}
INSTALLED = {"site-packages", "dist-packages"}
# With these, code can reach a definition without naming it.
REFLECTION = {"globals", "locals", "vars", "getattr", "eval", "exec", "inspect", "__dict__"}
REFLECTION |= {"__subclasses__", "__init_subclass__", "metaclass", "attrgetter"}
DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
IN_MEMORY = "the script or notebook"
MAIN_GUARD = "__name__ == '__main__'"

_sources_read: dict[str, tuple[Path, bytes]] = {}


def digests_of_named(path: str) -> Digests:
    """Return the digests of `package.module:name`, and of the own modules that it imports."""
    module, _, name = path.partition(":")
    trees = _own_trees([module], package=module.partition(".")[0])
    if module == "__main__":
        live = _parsed(source_in_main(name).encode())
        trees |= _own_trees({*_imported(live, "")} - trees.keys()) | {IN_MEMORY: live}
    return _digests(trees, name)


def digests_of_file(file: Path, name: str) -> Digests:
    """Return the digests for a name in a file that is run rather than imported."""
    tree = _parsed(file.read_bytes())
    helpers = _own_trees(_imported(tree, ""), beside=file.parent)
    return _digests({**helpers, file.stem: tree}, name)


def forget_edited() -> None:
    """Have all own code imported afresh, if a module was edited since this process read it.

    A notebook or a comparison would otherwise run the old code under the digests of the new.
    """
    if any(not file.is_file() or file.read_bytes() != old for file, old in _sources_read.values()):
        for name in _sources_read.keys() - {"__main__"}:
            parent, _, child = name.rpartition(".")
            if sys.modules.pop(name, None) and parent in sys.modules:
                vars(sys.modules[parent]).pop(child, None)
        _sources_read.clear()


def start_afresh() -> None:
    """Forget edited code, and also what a dataset gave, since its files may have changed."""
    forget_edited()
    SCANS.clear()


def _own_trees(names: Iterable[str], package: str = "", beside: Path | None = None) -> Trees:
    """Parse these modules and the own ones that they import, without running anything.

    Of the installed packages, only `package` counts as own.
    """
    look_in_working_directory()
    trees, seen, waiting = Trees(), set[str](), list(names)
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if not name or name in seen or top in LIBRARIES or top in sys.stdlib_module_names:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = _find(name, beside)
        if not spec or not (file := Path(spec.origin or "")).match("*.py") or not file.is_file():
            continue
        if top == package or INSTALLED.isdisjoint(file.parts):
            _sources_read[name] = file, (source := file.read_bytes())
            trees[name] = tree = _parsed(source)
            if name == "__main__":  # The rest of a script starts the run, and may well differ.
                kept = (*DEFINITIONS, ast.Import, ast.ImportFrom)
                tree.body = [node for node in tree.body if isinstance(node, kept)]
            waiting += _imported(tree, spec.parent or "")
    return trees


def _find(name: str, beside: Path | None) -> ModuleSpec | None:
    """Find a module without importing any package on the way, as `find_spec` would."""
    parent, _, child = name.rpartition(".")
    if parent:
        places = (spec := _find(parent, beside)) and spec.submodule_search_locations
        found = PathFinder.find_spec(child, list(places or ()))
        if found:
            found.name = name
        return found
    if name == "__main__":
        return ModuleSpec(name, None, origin=getattr(sys.modules[name], "__file__", None))
    with suppress(ImportError, ValueError):
        return (beside and PathFinder.find_spec(name, [str(beside)])) or find_spec(name)
    return None


def _parsed(source: bytes) -> ast.Module:
    """Parse a module, without its code for scripts.

    A file that cannot be parsed cannot have run either.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")
    tree.body = [node for node in tree.body if not _is_for_scripts(node)]
    return tree


def _is_for_scripts(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == MAIN_GUARD and not node.orelse


def _imported(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield every name that may be of a module, wherever in the file it is imported."""
    for node in ast.walk(tree):
        with suppress(ImportError):  # A relative import that leads nowhere.
            match node:
                case ast.Import(names=names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(module=module, names=names, level=level):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{each.name}" for each in names)
                case ast.Call(func=called, args=[ast.Constant(value=str(name)), *_]):
                    if ast.unparse(called).endswith(("import_module", "__import__")):
                        yield resolve_name(name, package)


def _digests(trees: Trees, name: str) -> Digests:
    used = _names_in_use(trees, name)
    said = {
        module: _plain([node for node in tree.body if _counts(node, used) or used & REFLECTION])
        for module, tree in sorted(trees.items())
    }
    return {
        module: hashlib.sha256(ascii(plain).encode()).hexdigest()[:20]
        for module, plain in said.items()
        if plain
    }


def _names_in_use(trees: Mapping[str, ast.Module], name: str) -> set[str]:
    """Return the names that this one reaches, directly or not.

    So adding a second model or strategy to a file does not cost the first's runs.
    """
    used, waiting = {name}, [node for tree in trees.values() for node in tree.body]
    while reached := [node for node in waiting if _counts(node, used)]:
        waiting = [node for node in waiting if not _counts(node, used)]
        used.update(word for node in reached for word in _words(_plain(node)))
    return used


def _counts(node: ast.stmt, used: set[str]) -> bool:
    """Return whether a statement counts in the digest.

    Only a definition that nothing names does not, unless a decorator may register it.
    """
    if not isinstance(node, DEFINITIONS) or node.name in used or node.name.startswith("__"):
        return True
    return any("dataclass" not in ast.unparse(each) for each in node.decorator_list)


def _words(plain: object) -> Iterator[str]:
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, list | dict):
        for part in plain.values() if isinstance(plain, dict) else plain:
            yield from _words(part)


def _plain(node: object) -> object:
    """Turn a syntax tree into lists and dicts.

    Unlike `ast.dump`, they are the same in every version of Python.
    """
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_idle(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in ast.iter_fields(node) if name != "kind"}
    if isinstance(node, ast.JoinedStr):  # Some versions put empty text between the fields.
        fields["values"] = [_plain(v) for v in node.values if getattr(v, "value", None) != ""]
    # A later version's new fields are empty in code that an earlier version can read.
    return {"": type(node).__name__} | {
        k: v for k, v in sorted(fields.items()) if v not in (None, [])
    }


def _is_idle(node: object) -> bool:
    """Return whether the node is a docstring, `...` or `pass`."""
    is_bare_value = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_bare_value or isinstance(node, ast.Pass)
