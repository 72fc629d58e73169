"""Makes a line magic of a function: its parsing, `?` help, completion and errors."""

import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any

from dlnb.core.errors import BadValue, Error, Refusal, user_frames, with_notes
from dlnb.ui.magics import completion, statement
from dlnb.ui.magics.magic_line import Flag, parse
from dlnb.ui.magics.split_words import split_words

PROGRESS = Flag(
    "progress", "switch", "on|plain|off", "How to show progress. plain works without widgets.", ("on", "plain", "off")
)


@dataclass(frozen=True)
class Magic:
    name: str
    about: str
    example: str
    positionals: tuple[str, ...]
    flags: tuple[Flag, ...]
    commands: tuple[str, ...] = ()  # Words that the line may begin with.
    signs: str = "%"  # "%%" for a cell magic that shares its name with a line magic, and has other flags.
    hint: str = ""  # Follows the usage, after a line that can't be read.
    precheck: Callable[[list[str], Container[str]], None] | None = None  # Gets the line's words, and the variables.

    def register(self, shell: Any, function: Callable[..., Any]) -> None:
        def magic(line: str, local_ns: dict[str, Any] | None = None) -> Any:
            __tracebackhide__ = True
            with self.errors(self.how_to_use):
                if "--out" in split_words(line):
                    raise BadValue(f"There is no flag --out. Write NAME = %{self.name} ...")
                variables = {**shell.user_ns, **(local_ns or {})}
                if self.precheck:
                    self.precheck(split_words(line), variables)
                args, keywords = parse(line, self.positionals, self.flags, variables)
            with self.errors(), statement.running(line) as running:
                try:
                    return function(*args, **keywords)
                except KeyboardInterrupt as error:
                    if running.keeps_an_earlier_value:
                        error.add_note(f"The variable {running.target} still has its earlier value.")
                    raise

        self._install(shell, magic, "line")

    def register_for_cells(self, shell: Any, run: Callable[[str, str | None, dict[str, Any] | None], Any]) -> Any:
        """Registers and returns a line and cell magic. `run` gets the line, the cell and the locals, unparsed."""

        def magic(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
            __tracebackhide__ = True
            try:
                return run(line, cell, local_ns)
            except BaseException as error:
                error.__traceback__ = user_frames(error.__traceback__)
                raise

        self._install(shell, magic, "cell" if self.signs == "%%" else "line_cell")
        return magic

    def _install(self, shell: Any, magic: Callable[..., Any], kind: str) -> None:
        from IPython.core.magic import needs_local_scope, no_var_expand

        magic.__doc__, magic.__name__, magic.__qualname__ = self.help, self.name, self.name
        shell.register_magic_function(needs_local_scope(no_var_expand(magic)), kind, self.name)
        signs = {"line": "%", "cell": "%%", "line_cell": "%%?"}[kind]
        completion.register(shell, self.name, self.flags, self.commands, signs)

    def errors(self, hint: str = "") -> "_Errors":
        return _Errors(self.reword, hint)

    @property
    def usage(self) -> str:
        return f"{self.signs}{self.name} {' '.join(self.positionals)} [flags]"

    @property
    def how_to_use(self) -> str:
        return f"\nUsage: {self.usage}. {self.signs}{self.name}? lists the flags.{self.hint}"

    @property
    def help(self) -> str:
        def entry(flag: Flag) -> str:
            start = f"  {flag.name} {flag.placeholder}".ljust(27) + " "
            return textwrap.fill(flag.help, 92, initial_indent=start, subsequent_indent=" " * 28)

        return "\n".join([self.about.strip(), *["", "Flags:"] * bool(self.flags), *map(entry, self.flags)])

    def reword(self, message: str) -> str:
        """`batch_size` becomes --batch-size, and `resume=True` becomes --resume."""
        names = {flag.keyword: flag.name for flag in self.flags} | {name.lower(): name for name in self.positionals}

        def flag(match: re.Match[str]) -> str:
            value = (match[2] or "True").strip('"')
            return names[match[1]] + ("" if value == "True" else f" {value}") if match[1] in names else match[0]

        return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, message)


@dataclass(frozen=True)
class _Errors:
    """A context that shortens dlnb's errors to their message, and others to the user's frames. Notes are kept."""

    reword: Callable[[str], str]
    hint: str

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        from IPython import version_info
        from IPython.core.error import UsageError

        __tracebackhide__ = True
        if error is None:
            return
        if notes := getattr(error, "__notes__", None):
            error.__notes__ = [self.reword(str(note)) for note in notes]
        if isinstance(error, Refusal):
            raise UsageError(with_notes(self.reword(str(error)), error) + self.hint) from None
        if isinstance(error, Error):
            error.args = (self.reword(str(error)),)
        if isinstance(error, Error | KeyboardInterrupt):
            # IPython shows these lines in place of a traceback, whose frames would all be ours.
            text = "".join(traceback.format_exception_only(error)).removeprefix(f"{type(error).__module__}.")
            vars(error)["_render_traceback_"], error.__traceback__ = partial(list, text.splitlines()), None
        else:
            error.__traceback__ = user_frames(trace)
            if notes and version_info < (8, 15):  # Older IPython, as in Colab, doesn't show an error's notes.
                print(*error.__notes__, sep="\n", file=sys.stderr)
