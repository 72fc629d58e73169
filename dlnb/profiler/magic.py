"""The magics `%dperf` and `%%dperf`."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadValue, suggest
from dlnb.core.interrupts import deferred, interrupt_safe
from dlnb.ui.magics.magic import PROGRESS, Magic
from dlnb.ui.magics.magic_line import Flag, is_variable, parse

if TYPE_CHECKING:
    from dlnb.profiler.cells import CellWatcher
    from dlnb.ui.magics.cell_code import CellCode

_ABOUT = """
Plot a cell live as it runs, and say what slows it down.

    %%dperf [flags]              this cell
    %dperf [flags] STATEMENT     one statement
    %dperf [flags]               a monitor that stays live across cells
    %dperf on                    a badge under every later cell
    %dperf off                   ends the monitor and the badges
    %dperf last                  this notebook's latest recording, even of a kernel that was killed
    %dperf free                  frees the memory that the last error's traceback holds

It shows CPU, memory, disk, network and GPUs, and splits each training step into data, forward,
backward, optimizer and other. The code needs no change, and runs as it does without the magic.
If the cell runs out of memory, it says what held the memory, and what to do.

A recording has steps, phases, peak_memory, findings, trials, save(), export_trace() and plot().
dlnb.profiler.compare(before, after) shows what changed. From plain Python, use dlnb.profile.
"""
_FLAGS = (
    Flag("out", "literal", "NAME", "The variable that gets the recording, even if the cell fails."),
    Flag("ops", "switch", "", "Also list the costliest operators and modules, from three steps."),
    Flag("tune", "switch", "", "Then time likely changes on copies, for a minute, or as in --tune=3min."),
    Flag("interval", "literal", "TIME", "The time between two samples. Default: 100ms."),
    PROGRESS,
)
_COMMANDS = ("on", "off", "last", "free")
_USAGE = "\nUsage: %%dperf [flags] above a cell, or %dperf [flags] STATEMENT. %dperf? lists the flags."
# Flags come first, and the rest of the line is the user's own Python.
_FLAG = (
    r"--(?:(?:out|interval)\s+(?!--)(?:\{[^}]*\}|\S+)|progress\s+\w+(?!\S)|tune\s+\d[\w.]*(?=\s)|[a-z][\w-]*(?:=\S+)?)"
)
_LINE = re.compile(rf"((?:\s*{_FLAG})*)\s*(.*)", re.S)


class Dperf:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._watchers: dict[str, CellWatcher] = {}

    def __call__(self, line: str, cell: str | None = None, scope: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        with DPERF.errors(_USAGE):
            options, rest = self._parse(line, cell is not None)
        with DPERF.errors():
            if cell is None and (not rest or rest in _COMMANDS):
                with deferred():
                    return self._command(rest, options)
            source, profile = self._source(rest, cell, scope), _profile(options, rest[:80])
            if source.awaits:
                raise BadValue("With %dperf, await works only in a cell whose first line is %%dperf.")
        with self._profiled(profile, options):
            return source.run()

    async def awaiting(self, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        with DPERF.errors(_USAGE):
            options = self._parse(line, True)[0]
        with DPERF.errors():
            source, profile = self._source("", cell, None), _profile(options, "")
        with self._profiled(profile, options):
            return await source.run_awaiting()

    def transform(self, lines: list[str]) -> list[str]:
        """A magic can't await, so this rewrites a %%dperf cell that awaits into a call of `awaiting`."""
        if not (lines and re.match(r"%%dperf(\s|$)", lines[0])):
            return lines
        from dlnb.ui.magics.cell_code import awaits

        line, cell = lines[0][len("%%dperf") :].strip(), "".join(lines[1:])
        if not awaits(self._shell, cell):
            return lines
        return [f"await get_ipython().find_cell_magic('dperf').runner.awaiting({line!r}, {cell!r})\n"]

    def stop(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].close()

    def _parse(self, line: str, is_cell: bool) -> tuple[dict[str, Any], str]:
        match = _LINE.fullmatch(line)
        assert match
        flags, rest = match[1], match[2].strip()
        first, *others = rest.split(None, 1) or [""]
        if is_cell and first in _COMMANDS:
            raise BadValue(f"%dperf {first} takes one percent sign.")
        if is_cell:
            flags, rest = line, ""
        elif rest.startswith("#"):
            rest = ""
        elif first in _COMMANDS and "".join(others)[:2] in ("--", "# ", "#"):
            flags, rest = f"{flags} {others[0]}", first
        flags = re.sub(r"--tune[=\s]\s*(\d[\d.]*[a-z]\w*)", r"--tune='\1'", flags)  # A time is no Python.
        options = parse(flags, (), _FLAGS, self._shell.user_ns)[1]
        name = options.get("out", "_")
        if not is_variable(name):
            raise BadValue(f"`out` takes a variable's name; got {name!r}. For a file, use the recording's save().")
        return options, rest

    def _source(self, statement: str, cell: str | None, scope: dict[str, Any] | None) -> "CellCode":
        from dlnb.ui.magics.cell_code import CellCode

        if cell is not None:
            return CellCode(self._shell, "\n" + cell)  # So that lines have the numbers that the editor shows.
        if statement.isidentifier() and statement not in {**self._shell.user_ns, **(scope or {})}:
            raise BadValue(f"{statement} is not a variable, nor on, off, last or free.{suggest(statement, _COMMANDS)}")
        return CellCode(self._shell, statement, scope)

    @interrupt_safe
    def _profiled(self, profile: Any, options: dict[str, Any]) -> Iterator[None]:
        try:
            with profile:
                yield
        finally:
            self._assign_out(options, profile._recording)

    def _command(self, command: str, options: dict[str, Any]) -> Any:
        from dlnb.profiler import api
        from dlnb.profiler.cells import CellWatcher
        from dlnb.profiler.memory.release import release_last_traceback

        if command in ("off", "last", "free") and (extra := set(options) - ({"out"} if command == "last" else set())):
            raise BadValue(f"%dperf {command} takes no `{extra.pop()}`.")
        if options.get("tune"):
            raise BadValue("`tune` needs one cell. Put %%dperf --tune on top of the cell that trains.")
        if command == "free":
            return release_last_traceback()
        if command == "off":
            return self.stop()
        if command == "last":
            self._assign_out(options, recording := api.latest_of_notebook())
            return recording
        profile = _profile(options | {"progress": False}, "") if command else _profile(options, "all cells")
        if command in self._watchers:
            self._watchers.pop(command).close()
        self._watchers[command] = CellWatcher(self._shell, profile, badges=bool(command))
        self._assign_out(options, profile._recording)
        return None

    def _assign_out(self, options: dict[str, Any], recording: Any) -> None:
        if "out" in options:
            self._shell.user_ns[options["out"]] = recording


def _profile(options: dict[str, Any], title: str) -> Any:
    from dlnb.profiler.api import INTERVAL, Profile  # Loading the extension must stay quick.

    interval = options.get("interval", INTERVAL)
    return Profile(
        interval, options.get("ops", False), options.get("progress", True), title, options.get("tune", False)
    )


DPERF = Magic("dperf", _ABOUT, "%%dperf", (), _FLAGS, _COMMANDS)


def register(shell: Any) -> None:
    if hasattr(shell.find_cell_magic("dperf"), "runner"):  # After %reload_ext, keep the runner and its open profiles.
        return
    runner = Dperf(shell)
    vars(DPERF.register_for_cells(shell, runner))["runner"] = runner
    shell.input_transformers_cleanup.append(runner.transform)
