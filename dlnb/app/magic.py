"""The `%dlnb` magic, which lists the other magics or runs the doctor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dlnb.core.errors import BadValue, suggest
from dlnb.ui.drawing import markup
from dlnb.ui.magics.magic import Magic
from dlnb.ui.magics.magic_line import Flag, parse
from dlnb.ui.magics.split_words import split_words

_ABOUT = """
List dlnb's magics, or say what this machine can do.

    %dlnb                the magics
    %dlnb doctor         what works here, and how to get the rest
    %dlnb doctor --gpu   trains small models on the GPU for a few minutes, and checks their results
"""
_RULES = (
    "%dlnb doctor says what this machine can do. %gpipe? lists that magic's flags, and Tab completes them. "
    "A line magic returns its result, as in run = %gpipe …. For a cell magic, --out names the variable."
)


class _Overview:
    def __init__(self, magics: Sequence[Magic]) -> None:
        self._rows = [(magic.example, magic.about.strip().partition("\n")[0]) for magic in magics]

    def __repr__(self) -> str:
        return "\n".join([*(f"{example}\n    {about}" for example, about in self._rows), "", _RULES])

    def _repr_html_(self) -> str:
        return markup.result(markup.table(("magic", "what it does"), self._rows) + markup.small(_RULES))


def _run(magics: Sequence[Magic], line: str, cell: str | None, scope: Any) -> Any:
    __tracebackhide__ = True
    with DLNB.errors("\nUsage: %dlnb or %dlnb doctor [--gpu]."):
        given = split_words(line)
        if cell is not None:
            raise BadValue("%dlnb takes one percent sign.")
        if given[:1] not in ([], ["doctor"]):
            raise BadValue(f"There is no command {given[0]}.{suggest(given[0], DLNB.commands)}")
        options = parse(" ".join(given[1:]), (), DLNB.flags, {})[1]
    if not given:
        return _Overview(magics)
    from dlnb.app.doctor import Report
    from dlnb.app.self_test.runner import Results

    return Results(partial(print, flush=True)) if options.get("gpu") else Report()


_GPU = Flag("gpu", "switch", "", "For doctor: check dlnb's results on this machine's GPUs, or else on its CPU.")
DLNB = Magic("dlnb", _ABOUT, "%dlnb", (), (_GPU,), ("doctor",))


def register(shell: Any, magics: Sequence[Magic]) -> None:
    DLNB.register_for_cells(shell, partial(_run, magics))
