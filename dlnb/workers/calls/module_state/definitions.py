"""Reads from a module's source what each name is bound to, where that is clear without running the module."""

import ast
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple


class Literal(NamedTuple):
    value: Any


class Defined(NamedTuple):
    """A name bound by `def` or `class`, with no decorator that could replace the object."""


class Imported(NamedTuple):
    module: str  # A relative one begins with dots.
    name: str | None  # None for the module itself.


Definition = Literal | Defined | Imported
Definitions = dict[tuple[str, ...], Definition]


def read(source: bytes) -> Definitions:
    """The definitions by attribute path. A name that is bound conditionally, or in two ways, is left out."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    return dict(_in_scope(tree.body, ()))


def _in_scope(body: list[ast.stmt], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Definition]]:
    plain = [(name, each, node) for node in body for name, each in _definitions(node)]
    bindings = Counter(name for node in body for name in _bound(node))
    for name, definition, node in plain:
        if isinstance(definition, Imported) and bindings[name] == sum(each[:2] == (name, definition) for each in plain):
            yield (*path, name), definition  # As after `import torch` and `import torch.nn`.
        elif bindings[name] == 1:
            yield (*path, name), definition
            if isinstance(node, ast.ClassDef):
                yield from _in_scope(node.body, (*path, name))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield from (((*path, name, key), each) for key, each in _defaults(node.args))


def _definitions(node: ast.stmt) -> Iterator[tuple[str, Definition]]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        if all(getattr(each, "id", "") in ("staticmethod", "classmethod", "property") for each in node.decorator_list):
            yield node.name, Defined()
    elif isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            yield alias.asname or package, Imported(alias.name if alias.asname else package, None)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield from ((alias.asname or alias.name, Imported(module, alias.name)) for alias in node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        with contextlib.suppress(ValueError, TypeError):
            value = Literal(ast.literal_eval(node.value))
            yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))


def _defaults(arguments: ast.arguments) -> Iterator[tuple[str, Literal]]:
    with contextlib.suppress(ValueError, TypeError):
        yield "__defaults__", Literal(tuple(map(ast.literal_eval, arguments.defaults)))
    with contextlib.suppress(ValueError, TypeError):
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        yield "__kwdefaults__", Literal({name.arg: ast.literal_eval(value) for name, value in pairs if value})


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds or deletes in its own scope."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)
