"""Tab completion on a magic's line."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from dlnb.ui.magics.magic_line import Flag


def register(shell: Any, name: str, flags: Sequence[Flag], commands: Sequence[str] = (), signs: str = "%%?") -> None:
    """`signs` is a pattern for the percent signs before the name."""
    from IPython.core import completer

    pattern, identifier = rf"(.*=)?\s*{signs}{name}\s", f"dlnb.{signs}{name}"

    def complete(line: str) -> tuple[str, list[str]]:
        *before, word = re.split(r"\s+", line)
        variables = (key for key in shell.user_ns if key not in shell.user_ns_hidden and key[:1] != "_")
        options = _options(before, word, flags, variables) if re.match(pattern, line) else []
        options += commands if before == [f"%{name}"] else ()
        return word, [option for option in options if option.startswith(word)]

    def hook(_shell: Any, event: Any) -> list[str]:
        word, options = complete(event.text_until_cursor)
        return [option[len(word) - len(event.symbol) :] for option in options]

    if not hasattr(completer, "context_matcher"):  # Before IPython 8.6, where Jedi's guesses can't be kept out.
        shell.set_hook("complete_command", hook, re_key=pattern)
        return

    def matcher(context: Any) -> Any:
        word, options = complete(context.text_until_cursor)
        found = [completer.SimpleCompletion(option, type="param") for option in options]
        return {"completions": found, "matched_fragment": word, "suppress": True}

    completer.context_matcher(identifier=identifier)(matcher)
    matchers = shell.Completer.custom_matchers
    earlier = [each for each in matchers if getattr(each, "matcher_identifier", "") != identifier]
    matchers[:] = [matcher, *earlier]  # %reload_ext must not add a second one.


def _options(before: list[str], word: str, flags: Sequence[Flag], variables: Iterable[str]) -> list[str]:
    """The completions for `word`. If there are none, IPython goes on to attributes and paths."""
    if word.startswith("-"):
        return [flag.name for flag in flags if flag.name not in before]
    flag = next((flag for flag in flags if before[-1:] == [flag.name]), None)
    if flag and flag.kind in ("literal", "switch"):
        return list(flag.choices)
    return [*(flag.choices if flag else ()), *variables]
