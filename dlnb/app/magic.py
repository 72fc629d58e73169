"""The `%dlnb` magic, which lists the other magics or runs the doctor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dlnb.core.errors import BadValue, suggest
from dlnb.ui.drawing import markup
from dlnb.ui.magics.magic import Magic
from dlnb.ui.magics.split_words import split_words

_ABOUT = """
List dlnb's magics, or say what this machine can do.

    %dlnb            the magics
    %dlnb doctor     what works here, and how to get the rest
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
    with DLNB.errors("\nUsage: %dlnb or %dlnb doctor."):
        given = split_words(line)
        if cell is not None:
            raise BadValue("%dlnb takes one percent sign.")
        if given not in ([], ["doctor"]):
            raise BadValue(f"There is no command {' '.join(given)}.{suggest(given[0], DLNB.commands)}")
    if not given:
        return _Overview(magics)
    from dlnb.app.doctor import Report

    return Report()


DLNB = Magic("dlnb", _ABOUT, "%dlnb", (), (), ("doctor",))


def register(shell: Any, magics: Sequence[Magic]) -> None:
    DLNB.register_for_cells(shell, partial(_run, magics))
