"""Runs a cell's text as IPython would, but within a magic."""

import ast
import asyncio
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any


class NotPython(Exception):
    """Wraps a SyntaxError, for which IPython would otherwise list every frame down to the compiler's."""

    def __init__(self, shell: Any, error: SyntaxError) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self._lines: list[str] = shell.SyntaxTB.structured_traceback(type(error), error, [])

    def _render_traceback_(self) -> list[str]:
        return self._lines


@contextmanager
def compiling(shell: Any) -> Iterator[None]:
    """Within it, a syntax error looks as it does in a cell without a magic."""
    try:
        yield
    except SyntaxError as error:
        raise NotPython(shell, error) from error


class CellCode:
    def __init__(self, shell: Any, text: str, scope: dict[str, Any] | None = None) -> None:
        """Compiles at once, so that a syntax error is raised before anything is measured."""
        self._globals, self._locals = shell.user_global_ns, shell.user_ns if scope is None else scope
        if self._locals is not shell.user_ns:  # A comprehension or a lambda sees only globals.
            self._globals = {**self._globals, **self._locals}
        with compiling(shell):
            self._codes = _compiled(shell, text)
        self.awaits = any(code.co_flags & inspect.CO_COROUTINE for code in self._codes)

    def run(self) -> Any:
        __tracebackhide__ = True
        value = None
        for code in self._codes:
            value = eval(code, self._globals, self._locals)
        return value

    async def run_awaiting(self) -> Any:
        __tracebackhide__ = True
        value = None
        with _loop_kept_awake():
            for code in self._codes:
                value = eval(code, self._globals, self._locals)
                if code.co_flags & inspect.CO_COROUTINE:
                    value = await value
        return value


@contextmanager
def _loop_kept_awake() -> Iterator[None]:
    """The kernel acts on an interrupt, and so on Stop, only when its loop next wakes."""
    timers: list[asyncio.TimerHandle] = []

    def wake() -> None:
        timers[:] = [asyncio.get_running_loop().call_later(0.1, wake)]

    with suppress(RuntimeError):  # The running loop is not asyncio's.
        wake()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()


def awaits(shell: Any, text: str) -> bool:
    if "await" not in text and "async" not in text:
        return False
    return bool(shell.should_run_async(text, transformed_cell=shell.transform_cell(text)))


def _compiled(shell: Any, text: str) -> list[CodeType]:
    python = shell.transform_cell(text)
    if not python.startswith("\n"):
        python = "\n" * (len(text) - len(text.lstrip("\n"))) + python  # So that lines keep their numbers.
    name = shell.compile.cache(python, max(0, shell.execution_count - 1), raw_code=text)
    body = shell.transform_ast(shell.compile.ast_parse(python, filename=name)).body
    mode = "none" if _ends_quietly(shell, python) else shell.ast_node_interactivity
    if mode == "last_expr_or_assign" and body and (target := _target(body[-1])):
        body.append(ast.copy_location(ast.Expr(ast.copy_location(ast.Name(target, ast.Load()), body[-1])), body[-1]))
    trees: list[tuple[Any, str]] = [(ast.Module(body, []), "exec")]
    if mode == "all":
        trees = [(ast.Interactive([node]), "single") for node in body]
    elif mode != "none" and body and isinstance(body[-1], ast.Expr):
        trees = [(ast.Module(body[:-1], []), "exec"), (ast.Expression(body[-1].value), "eval")]
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        return [shell.compile(tree, name, kind) for tree, kind in trees]


def _ends_quietly(shell: Any, python: str) -> bool:
    check = getattr(shell.displayhook, "semicolon_at_end_of_expression", None)  # Since IPython 8.9.
    return bool(check(python) if check else python.rstrip().endswith(";"))


def _target(node: ast.stmt) -> str:
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    simple = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and len(targets) == 1
    return targets[0].id if simple and isinstance(targets[0], ast.Name) else ""
