"""Lines of text: tables, and output with progress bars that return to the start of their line."""

import re
from collections.abc import Sequence


def settled(text: str) -> str:
    """Of each bar only its last state."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


class Eraser:
    """Pads a line that is written over another rank's longer bar, whose rest would read as part of it."""

    def __init__(self) -> None:
        self._below = 0

    def __call__(self, text: str) -> str:
        return re.sub(r"([^\r\n]*)([\r\n])", self._pad, text)

    def _pad(self, found: re.Match[str]) -> str:
        line, ending = found.groups()
        padded = line.ljust(self._below) if line.startswith("[") else line
        self._below = 0 if ending == "\n" else len(line) or self._below
        return padded + ending


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
