"""Runs a `%%remote` cell, in a namespace that lasts from cell to cell."""

import ast
import linecache
import os
import sys
from functools import cache
from typing import Any

from dlnb.workers.agent import pictures
from dlnb.workers.protocol import pickling


def run_cell(
    name: str, code: str, given: dict[str, Any], definitions: dict[str, Any], wanted: list[str]
) -> tuple[str | None, dict[str, Any], list[bytes]]:
    """Returns the last expression as text, the `wanted` variables that exist, and the cell's figures as PNG."""
    os.environ["MPLBACKEND"] = "module://dlnb.workers.agent.figures"
    names = vars(sys.modules["__main__"])
    for key, each in {"get_ipython": _shell, **definitions}.items():
        pickling.lend(key, each)
    names.update(given)
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree = ast.parse(code, name)
    if any(isinstance(node, ast.Name) and node.id == "display" for node in ast.walk(tree)):
        _shell()  # Without a shell, `display` only prints.
    shows = tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";")
    last = tree.body.pop() if shows else None
    try:
        exec(compile(tree, name, "exec"), names)
        value = eval(compile(ast.Expression(last.value), name, "eval"), names) if isinstance(last, ast.Expr) else None
        _show_figures(value)
        return None if value is None else repr(value), {k: names[k] for k in wanted if k in names}, pictures.shown[:]
    finally:  # A failed cell's figures must not appear under the next.
        pictures.shown.clear()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")


def _show_figures(value: Any) -> None:
    """As in a notebook, pyplot's open figures are shown when the cell ends."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    found = list(map(pyplot.figure, pyplot.get_fignums())) if pyplot else []
    for figure in dict.fromkeys(found + [value] * pictures.is_figure(value)):
        _show(figure)


def _show(figure: Any) -> None:
    from dlnb.workers.agent import figures

    figures.keep(figure)


@cache
def _shell() -> Any:
    """The IPython shell for `!command`, magics and `display`. It is slow to start, so it is made at first use."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config, user_module=sys.modules["__main__"])
    shell.display_pub.publish = pictures.publish
    shell.display_formatter.active_types = ["text/plain", "image/png"]
    shell.display_formatter.ipython_display_formatter.enabled = True
    shell.display_formatter.ipython_display_formatter.for_type_by_name("matplotlib.figure", "Figure", _show)
    shell.register_magic_function(lambda line: None, magic_name="matplotlib")  # Figures are always inline.
    shell.extension_manager.load_extension("dlnb")
    return shell
