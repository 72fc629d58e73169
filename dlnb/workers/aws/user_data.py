"""Builds the cloud-init user data for an instance: a user with the cluster's key, a host key, and the guard."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from dlnb.core import files
from dlnb.core.errors import BadValue, Failed
from dlnb.workers.agent.limits import GUARD_FOLDER
from dlnb.workers.aws.instance_states import FETCH_TIME
from dlnb.workers.state.cluster_record import Ec2Record

_UNIT = """[Unit]
Description=Ends this instance when it is idle or out of time
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh /usr/local/sbin/dlnb-guard
Restart=always
RestartSec=5
OOMScoreAdjust=-1000

[Install]
WantedBy=multi-user.target
"""


def login() -> str:
    """The name of the SSH user. dlnb creates its own, since images name their default user differently."""
    user = os.environ.get("DLNB_LOGIN", "dlnb")
    if not re.fullmatch(r"[a-z_][\w.-]*", user):
        raise BadValue(f"DLNB_LOGIN is {user!r}, which can't name a user.")
    return user


def key_pair(path: Path) -> tuple[str, str]:
    """Returns the private and the public key at `path`, and generates them if they don't exist."""
    public = path.with_suffix(".pub")
    if not public.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "dlnb", "-f", f"{scratch}/key"]
            made = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
            if made.returncode:
                raise Failed(f"ssh-keygen failed: {made.stderr.decode(errors='replace')}")
            files.write_private(path, Path(scratch, "key").read_bytes())
            files.write_private(public, Path(scratch, "key.pub").read_bytes())
    return path.read_text(), public.read_text().strip()


def compose(cloud: Ec2Record, user_key: str, host_keys: tuple[str, str]) -> str:
    values = {
        "FOLDER": GUARD_FOLDER,
        "USER": cloud.user,
        "DEADLINE": f"{cloud.deadline:.0f}",
        "FETCH": str(FETCH_TIME),
        "IDLE": f"{cloud.idle:.0f}",
        "SHUTDOWN": os.environ.get("DLNB_SHUTDOWN", "shutdown -h now || poweroff -f"),
    }

    def script(name: str) -> str:
        return re.sub("@([A-Z]+)@", lambda found: values[found[1]], Path(__file__).with_name(name).read_text("utf-8"))

    user = {
        "name": cloud.user,
        "shell": "/bin/bash",
        "sudo": "ALL=(ALL) NOPASSWD:ALL",
        "ssh_authorized_keys": [user_key],
    }
    written = {
        "/usr/local/sbin/dlnb-guard": script("guard.sh"),
        "/usr/local/sbin/dlnb-first-boot": script("first_boot.sh"),
        "/etc/systemd/system/dlnb-guard.service": _UNIT,
    }
    config = {
        "users": ["default", user],
        "ssh_pwauth": False,
        "ssh_keys": {"ed25519_private": host_keys[0], "ed25519_public": host_keys[1]},
        "write_files": [{"path": path, "permissions": "0644", "content": text} for path, text in written.items()],
        "runcmd": [["sh", "/usr/local/sbin/dlnb-first-boot"]],
    }
    return "#cloud-config\n" + json.dumps(config, indent=1)  # JSON is YAML, and quotes everything.
