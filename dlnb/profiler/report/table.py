"""A table of texts."""

from typing import NamedTuple

from dlnb.core.lines import format_table


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    caption: str = ""

    def lines(self) -> list[str]:
        return format_table([self.header, *self.rows])
