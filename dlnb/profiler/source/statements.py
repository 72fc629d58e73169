"""Finds statements in the user's source: the one that adds to a variable, and those that compute a loss."""

import ast
import linecache
import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import lru_cache

from dlnb.profiler.source.frames import is_users

_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "put", "setdefault", "push"}


def line_that_adds(names: Iterable[str], seen: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The file and line that most likely add to a variable with these `names`. `seen` are lines that have run."""
    paths, near = [_parts(name) for name in names], list(seen)
    files = dict.fromkeys([*(file for file, _ in near), *filter(is_users, reversed(list(linecache.cache)))])
    found = []
    for order, file in enumerate(list(files)[:200]):
        for line, target in _additions("".join(linecache.getlines(file))):
            if fit := max(_fit(path, target) for path in paths):
                distance = min((abs(line - other) for where, other in near if where == file), default=10**6 + order)
                found.append((distance >= 10**6, -fit, distance, file, line))
    return min(found)[3:] if found else None


def up_to_the_loss(file: str, line: int) -> tuple[int, int, str] | None:
    """The first and last line, and the text, of the statements from the one in `line` to the backward pass."""
    source = linecache.getlines(file)
    for node in ast.walk(_parsed("".join(source))):
        blocks = (getattr(node, field, None) for field in ("body", "orelse"))
        for body in (each for each in blocks if isinstance(each, list)):
            for number, first in enumerate(body):
                if first.lineno <= line <= first.end_lineno and not hasattr(first, "body"):
                    later = enumerate(body[number:], number)
                    end = next((index for index, each in later if "backward(" in ast.unparse(each)), number)
                    last = body[max(number, end - 1)].end_lineno
                    return first.lineno, last, textwrap.dedent("".join(source[first.lineno - 1 : last])).rstrip()
    return None


def _parts(path: str) -> list[str]:
    return re.findall(r"\w+", path)


def _fit(path: list[str], target: tuple[list[str], list[str]]) -> int:
    """2 if the target ends as the variable's path does, and 1 if it only may, as `history[key]` does."""
    whole, bare = target
    if whole[-1:] == path[-1:]:
        return 2
    return int(bare[-1:] == path[-1:] or (len(path) > 1 and bare[-1:] == path[-2:-1] and whole == bare))


@lru_cache(256)
def _additions(source: str) -> list[tuple[int, tuple[list[str], list[str]]]]:
    """Each line that adds to something, with that thing's names: with its constant keys, and without any key."""
    return [(node.lineno, (_names(each, True), _names(each, False))) for node, each in _targets(_parsed(source))]


def _targets(tree: ast.AST) -> Iterator[tuple[ast.stmt | ast.expr, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
                yield node, target
            case ast.AugAssign(target=target):
                yield node, target
            case ast.Assign(targets=[ast.Subscript(value=target)]):
                yield node, target
            case ast.Assign(targets=[targets], value=value):  # As in `total = total + loss`, or `y, h = rnn(x, h)`.
                read = {ast.unparse(each) for each in ast.walk(value) if isinstance(each, ast.Name | ast.Attribute)}
                parts = targets.elts if isinstance(targets, ast.Tuple) else [targets]
                yield from ((node, each) for each in parts if ast.unparse(each) in read)


def _names(node: ast.expr, with_keys: bool) -> list[str]:
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=value, attr=name):
            return [*_names(value, with_keys), name]
        case ast.Subscript(value=value, slice=ast.Constant(value=str(key))) if with_keys:
            return [*_names(value, with_keys), *_parts(key)]
        case ast.Subscript(value=value) | ast.Call(func=ast.Attribute(value=value)):
            return _names(value, with_keys)
    return []


def _parsed(source: str) -> ast.AST:
    # A magic's line is no Python, and some versions of IPython keep a cell's text as it was typed.
    plain = re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", source)
    for text in (source, plain):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError):
            continue
    return ast.Module([], [])
