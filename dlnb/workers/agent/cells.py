"""Runs a `%%remote` cell, in a namespace that lasts from cell to cell."""

import ast
import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from dlnb.workers.agent import pictures
from dlnb.workers.protocol import pickling

_BACKEND = "module://dlnb.workers.agent.figures"


def run_cell(
    name: str, code: str, given: dict[str, Any], definitions: dict[str, Any], wanted: list[str]
) -> tuple[str | None, dict[str, Any]]:
    """Returns the last expression as text, and the `wanted` variables that exist."""
    names = vars(sys.modules["__main__"])
    for key, each in {"get_ipython": _shell, **definitions}.items():
        pickling.lend(key, each)
    names.update(given)
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree = ast.parse(code, name)
    if "IPython.display" in sys.modules or re.search(r"\b(display|clear_output)\b", code):
        _shell()  # Without a shell, `display` only prints.
    shows = tree.body and isinstance(tree.body[-1], ast.Expr) and not _has_semicolon(tree.body[-1], code)
    last = tree.body.pop() if shows else None
    _use_inline_figures_once()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")  # Those of a call or of an interrupted cell don't belong under this one.
    with _displaying():
        exec(compile(tree, name, "exec"), names)
        value = eval(compile(ast.Expression(last.value), name, "eval"), names) if isinstance(last, ast.Expr) else None
        _show_figures(value)
        if hasattr(type(value), "_repr_png_"):
            pictures.publish(_shell().display_formatter.format(value)[0])
            value = None
    return None if value is None else repr(value), {key: names[key] for key in wanted if key in names}


def _has_semicolon(statement: ast.stmt, code: str) -> bool:
    line = code.encode().splitlines()[(statement.end_lineno or 1) - 1]  # ast counts columns in bytes.
    return line[statement.end_col_offset :].lstrip().startswith(b";")


def show_figures_of_failed_cell() -> None:
    """A call of its own: a rank that drew before it reported its error would be overtaken by the other ranks'."""
    with _displaying():
        _show_figures(None)


def _show_figures(value: Any) -> None:
    if "matplotlib.figure" in sys.modules:
        _figures().show(value)


@contextlib.contextmanager
def _displaying() -> Iterator[None]:
    pictures.in_cell = True
    try:
        yield
    finally:
        pictures.in_cell = False


def _use_inline_figures(_line: str = "") -> None:
    os.environ["MPLBACKEND"] = _BACKEND
    if matplotlib := sys.modules.get("matplotlib"):  # It has read the variable already.
        matplotlib.use(_BACKEND)


_use_inline_figures_once = cache(_use_inline_figures)  # After that, the user's `matplotlib.use` holds.


def _figures() -> Any:
    from dlnb.workers.agent import figures

    return figures


@cache
def _shell() -> Any:
    """The IPython shell for `!command`, magics and `display`. It is slow to start, so it is made at first use."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config, user_module=sys.modules["__main__"])
    shell.display_pub.publish, shell.display_pub.clear_output = pictures.publish, pictures.clear_output
    formatters = shell.display_formatter.formatters
    shell.display_formatter.active_types = ["text/plain", *(kind for kind in pictures.TYPES if kind in formatters)]
    formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", lambda figure: _figures().as_png(figure))
    shell.register_magic_function(_use_inline_figures, magic_name="matplotlib")
    shell.extension_manager.load_extension("dlnb")
    return shell
