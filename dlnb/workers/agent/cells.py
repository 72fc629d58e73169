"""Runs a `%%remote` cell, in a namespace that lasts from cell to cell."""

import ast
import contextlib
import io
import linecache
import os
import sys
import warnings
from functools import cache
from typing import Any

from dlnb.workers.protocol import pickling


def run_cell(
    name: str, code: str, given: dict[str, Any], definitions: dict[str, Any], wanted: list[str]
) -> tuple[str | None, dict[str, Any], list[bytes]]:
    """Returns the last expression as text, the `wanted` variables that exist, and the cell's figures as PNG."""
    os.environ["MPLBACKEND"] = "agg"  # A local worker inherits the kernel's, which needs a notebook.
    warnings.filterwarnings("ignore", ".*non-interactive, and thus cannot be shown")
    names = vars(sys.modules["__main__"])
    for key, each in {"get_ipython": _shell, **definitions}.items():
        pickling.lend(key, each)
    names.update(given)
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree = ast.parse(code, name)
    shows = tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";")
    last = tree.body.pop() if shows else None
    exec(compile(tree, name, "exec"), names)
    value = eval(compile(ast.Expression(last.value), name, "eval"), names) if isinstance(last, ast.Expr) else None
    return None if value is None else repr(value), {key: names[key] for key in wanted if key in names}, _pictures(value)


def _pictures(value: Any) -> list[bytes]:
    """As in a notebook, pyplot's figures are shown and closed when the cell ends."""
    pyplot, found = sys.modules.get("matplotlib.pyplot"), []
    figures = list(map(pyplot.figure, pyplot.get_fignums())) if pyplot else []
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())) and value not in figures:
        figures.append(value)
    for figure in figures:
        with contextlib.suppress(Exception):  # A figure that can't be drawn must not cost the cell's results.
            figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
            found.append(file.getvalue())
    if pyplot:
        pyplot.close("all")
    return found


@cache
def _shell() -> Any:
    """The IPython shell for `!command` and magics. It is slow to start, so it is made at first use."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config, user_module=sys.modules["__main__"])
    shell.extension_manager.load_extension("dlnb")
    return shell
