"""The engine that runs stages in processes, on this machine or on a cluster."""

from packaging.version import Version

_OLDEST, NEWEST_TRIED = (2, 8), "2.16"


def lack(torch: str) -> str:
    """Why that version of torch won't do, or ''. The engine stands on private parts of its pipelining."""
    if Version(torch).release >= _OLDEST:
        return ""
    oldest = ".".join(map(str, _OLDEST))
    return f"Processes need PyTorch {oldest} or newer, and this is {torch}. Run: pip install -U torch"
