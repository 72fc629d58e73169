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
) -> tuple[str | None, dict[str, Any]]:
    """Returns the last expression as text, and the `wanted` variables that exist."""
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
    value = None
    try:
        exec(compile(tree, name, "exec"), names)
        value = eval(compile(ast.Expression(last.value), name, "eval"), names) if isinstance(last, ast.Expr) else None
    except KeyboardInterrupt:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")  # A rank that takes long to stop is killed, so there is no time to draw.
        raise
    finally:
        if "matplotlib.figure" in sys.modules:  # As in a notebook, a failed cell shows its open figures too.
            _backend().show(value)
    return None if value is None else repr(value), {key: names[key] for key in wanted if key in names}


def _backend() -> Any:
    from dlnb.workers.agent import figures

    return figures


@cache
def _shell() -> Any:
    """The IPython shell for `!command`, magics and `display`. It is slow to start, so it is made at first use."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config, user_module=sys.modules["__main__"])
    shell.display_pub.publish = pictures.publish
    shell.display_formatter.active_types = ["text/plain", "image/png"]
    by_type = shell.display_formatter.ipython_display_formatter
    by_type.enabled = True
    by_type.for_type_by_name("matplotlib.figure", "Figure", lambda figure: _backend().send(figure))
    shell.register_magic_function(lambda line: None, magic_name="matplotlib")  # Figures are always inline.
    shell.extension_manager.load_extension("dlnb")
    return shell
