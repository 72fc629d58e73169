"""Builds the ssh command that starts a program on a worker."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadValue, NotInstalled, Unusable
from dlnb.workers.state.cluster_record import ClusterRecord

_HOST = re.compile(r"(?:(?P<user>\w[\w.@+-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<six>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?")
_ALWAYS = {
    "BatchMode": "yes",  # Nobody could answer a prompt.
    "ConnectTimeout": "15",
    "ServerAliveInterval": "15",
    "ServerAliveCountMax": "8",
    "ClearAllForwardings": "yes",
    "ForwardX11": "no",
    "RemoteCommand": "none",
    "LogLevel": "ERROR",
}


def require(*programs: str) -> None:
    if sys.platform == "win32":
        raise Unusable("Workers need a POSIX system on this side too. On Windows, run the notebook in WSL.")
    for program in programs:
        if not shutil.which(program):
            raise NotInstalled(f"Workers need OpenSSH's {program}. On Debian: apt-get install openssh-client")


def check(host: object) -> str:
    if not isinstance(host, str) or not _HOST.fullmatch(host):
        raise BadValue(f"{host!r} is not a host. Write it like user@host or host:2222, and options in ~/.ssh/config.")
    return host


def command(record: ClusterRecord, index: int, words: Sequence[str]) -> list[str]:
    place = record.places[index]
    if record.provider == "local":
        return list(words)
    options = dict(_ALWAYS)
    if record.cloud:
        host, options = place.host, options | _pinned(record, place.instance) | {"User": record.cloud.user}
    else:
        parts: Any = _HOST.fullmatch(check(place.host))
        host = parts["name"] or parts["six"]
        options |= {name: parts[name.lower()] for name in ("User", "Port") if parts[name.lower()]}
    config = ["-F", os.environ["DLNB_SSH_CONFIG"]] if os.environ.get("DLNB_SSH_CONFIG") else []
    flags = [f"-o{name}={value}" for name, value in options.items()]
    return ["ssh", "-T", *config, *flags, "--", host, shlex.join(words)]


def _pinned(record: ClusterRecord, instance: str) -> dict[str, str]:
    """The options that trust only this instance's recorded host key, whichever machine has its address now."""
    return {
        "IdentityFile": _quoted(record.folder / "key"),
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": _quoted(record.folder / f"{instance}.host"),
        "GlobalKnownHostsFile": os.devnull,
        "HostKeyAlias": instance,
        "HostKeyAlgorithms": "ssh-ed25519" if not has_own_host_key(record, instance) else "ecdsa-sha2-nistp256",
        "StrictHostKeyChecking": "yes",
        "CheckHostIP": "no",
        "UpdateHostKeys": "no",
        "ControlPath": "none",
        "ForwardAgent": "no",
    }


def has_own_host_key(record: ClusterRecord, instance: str) -> bool:
    """Whether the instance's own host key has replaced the temporary key from its user data."""
    path = record.folder / f"{instance}.host"
    return path.exists() and " ecdsa-" in path.read_text()


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def advice(stderr: str, host: str) -> str:
    """The fix for an error that ssh printed, or ""."""
    if "HOST IDENTIFICATION HAS CHANGED" in stderr:
        return "Its host key has changed. Find out why before you trust it."
    if "Host key verification failed" in stderr:
        return f"Connect to {host} once from a terminal, to check its host key and keep it."
    if "Permission denied" in stderr:
        return f"dlnb can't type a password. Install your key there with ssh-copy-id {host}, or load it with ssh-add."
    if re.search(r"python3: (command )?not found|command not found: python3", stderr):
        return "Install python3 there, 3.8 or newer."
    return ""
