"""Our errors. Each derives from `Error` and from the built-in that callers would catch.

A message names the cause and the fix. It writes an argument as `name` or `name=value` in
backticks, which a magic shows as its flag.
"""

import difflib
from collections.abc import Iterable
from types import TracebackType


class Error(Exception):
    """The base of every error that dlnb raises."""

    _left_unfetched = False  # A cluster was not terminated, because its results could not be fetched.


class Refusal(Error):
    """A call that can't be carried out as it was made. A magic shows it as a usage error, with no traceback."""


class BadValue(Refusal, ValueError):
    pass


class BadType(Refusal, TypeError):
    pass


class AlreadyExists(Refusal, FileExistsError):
    pass


class Busy(Refusal, RuntimeError):
    pass


class Missing(Refusal, FileNotFoundError):
    pass


class NotInstalled(Refusal, ImportError):
    pass


class Unusable(Refusal, RuntimeError):
    """The call is valid, but something that it needs is in no state to be used."""


class Denied(Refusal, PermissionError):
    pass


class TooLarge(Refusal, ValueError, MemoryError):
    """NumPy raises either of these for an array that is too large to allocate."""


class Overflow(Refusal, OverflowError):
    pass


class Mismatch(Error, ValueError):
    """Two things that must agree do not."""


class TooFew(Refusal, IndexError):
    pass


class BrokenRule(Error, RuntimeError):
    """The user's code did something that dlnb relies on it not to do."""


class NotFinite(Error, FloatingPointError):
    pass


class WriteFailed(Error, OSError):
    pass


class Lost(Error, ConnectionError):
    """Another machine doesn't answer."""


class Failed(Error, RuntimeError):
    """Work in another process did not finish."""


class TimedOut(Error, TimeoutError):
    pass


class Notice(UserWarning):
    """A warning about something that changes a result, for cases where no notebook view can show it."""


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' with the nearest of `known`, or '' if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.55)
    return f" Did you mean {near[0]}?" if near else ""


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    """Returns `value` if it is one of the `choices` for the argument `name`, and raises otherwise."""
    choices = list(choices)
    if isinstance(value, str) and value in choices:
        return value
    raise BadValue(f"`{name}` is one of {', '.join(choices)}; got {value!r}.{suggest(str(value), choices)}")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]


def with_notes(text: str, error: BaseException, joint: str = "\n") -> str:
    return joint.join([text, *getattr(error, "__notes__", ())])


def user_frames(trace: TracebackType | None) -> TracebackType | None:
    """`trace` without dlnb's frames and torch's call wrappers. If dlnb itself raised, all frames stay."""
    entries = []
    while trace:
        entries.append((trace.tb_frame.f_globals.get("__name__", ""), trace))
        trace = trace.tb_next
    if not entries or entries[-1][0].startswith("dlnb."):
        return entries[0][1] if entries else None
    for module, entry in reversed(entries):
        if not module.startswith(("dlnb.", "contextlib", "torch.nn.modules.module")) or trace is None:
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
