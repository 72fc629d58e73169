"""Runs a `%%remote` cell, in a namespace that lasts from cell to cell."""

import ast
import linecache
import sys
from functools import cache
from typing import Any

from dlnb.workers.protocol import pickling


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
    shows = tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";")
    last = tree.body.pop() if shows else None
    exec(compile(tree, name, "exec"), names)
    value = eval(compile(ast.Expression(last.value), name, "eval"), names) if isinstance(last, ast.Expr) else None
    return None if value is None else repr(value), {key: names[key] for key in wanted if key in names}


@cache
def _shell() -> Any:
    """The IPython shell for `!command` and magics. It is slow to start, so it is made at first use."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False})
    shell: Any = InteractiveShell.instance(config=config, user_module=sys.modules["__main__"])
    shell.extension_manager.load_extension("dlnb")
    return shell
