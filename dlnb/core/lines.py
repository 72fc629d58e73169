"""Formats plain text: tables, and logs with progress bars that overwrite their line."""

import re
from collections.abc import Sequence


def final_lines(text: str) -> str:
    """The text as a terminal would leave it, with only the last state of each progress bar."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


class BarPadder:
    """Pads a line that overwrites another rank's longer progress bar, so that the rest of the bar doesn't show."""

    def __init__(self) -> None:
        self._below = 0

    def __call__(self, text: str) -> str:
        return re.sub(r"([^\r\n]*)([\r\n])", self._pad, text)

    def _pad(self, found: re.Match[str]) -> str:
        line, ending = found.groups()
        padded = line.ljust(self._below) if line.startswith("[") else line
        self._below = 0 if ending == "\n" else len(line) or self._below
        return padded + ending


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
