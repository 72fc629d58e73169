"""A real sshd on loopback, as a machine with a home of its own."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

_CABLED = "192.0.2."
# Connects from inside a namespace, and hands the socket to ssh.
_DIAL = "from socket import *;import sys;send_fds(socket(fileno=1),[b'0'],[create_connection(sys.argv[1:]).detach()])"


connections = psutil.Process.net_connections if psutil.version_info >= (6,) else psutil.Process.connections


def program():
    return shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


def client_config(path, *lines):
    """Builds an ssh configuration with which ssh can reach only loopback."""
    path.write_text("\n".join(["Host * !127.*", "ProxyCommand false", "Host *", "IdentityAgent none", *lines, ""]))
    return str(path)


class Machine:
    def __init__(self, root, address, port, prefix=()):
        self.root, self.address, self.port, self._prefix = root, address, port, prefix
        self.env = {"HOME": str(root / "home"), "DLNB_GUARD": str(root / "var/lib/dlnb")}
        self._sshd = None
        for folder in ("home", "etc/ssh"):
            (root / folder).mkdir(parents=True, exist_ok=True)

    def start(self, authorized, env=()):
        (self.root / "authorized").write_text(authorized)
        lines = [
            f"ListenAddress {self.address}:{self.port}",
            *(f"HostKey {key}" for key in self.root.glob("etc/ssh/ssh_host_*_key")),
            f"AuthorizedKeysFile {self.root}/authorized {self.root}/pushed {self.root}/home/.ssh/authorized_keys",
            "SetEnv " + " ".join(f"{name}={value}" for name, value in (self.env | dict(env)).items()),
            *("PidFile none", "StrictModes no", "UsePAM no", "PasswordAuthentication no", "MaxStartups 100"),
            "Subsystem sftp internal-sftp",
        ]
        (self.root / "sshd_config").write_text("\n".join(lines) + "\n")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        log = self.root / "sshd.log"
        log.unlink(missing_ok=True)
        self._sshd = subprocess.Popen([*self._prefix, program(), "-D", "-f", self.root / "sshd_config", "-E", log])
        while not (log.exists() and "listening" in log.read_text()):
            assert self._sshd.poll() is None, log.read_text()
            time.sleep(0.01)

    def processes(self, word=""):
        """The processes that were started on this machine and have `word` in their command."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("DLNB_GUARD") == self.env["DLNB_GUARD"] and word in " ".join(
                    process.cmdline()
                ):
                    found.append(process)
        return found

    def cut_connections(self):
        for process in psutil.Process(self._sshd.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    process.kill()

    def power_off(self):
        if self._sshd and self._sshd.poll() is None:
            self.cut_connections()
            self._sshd.kill()
            self._sshd.wait()
        while living := self.processes():
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()


@contextlib.contextmanager
def namespaces():
    """Two networks with one cable between them, and none to this machine. Yields the command that enters each."""
    holders = [subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], stdin=-1, stdout=-1) for _ in range(2)]
    try:
        if not all(holder.stdout.readline() for holder in holders):
            pytest.skip("Making a network namespace takes root.")
        spaces = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        subprocess.run([*spaces[0], *cable.split()], check=True)
        for number, space in enumerate(spaces, 1):
            script = f"ip address add {_CABLED}{number}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*space, "sh", "-c", script], check=True)
        yield spaces
    finally:
        for holder in holders:
            holder.communicate()


@contextlib.contextmanager
def hosts(folder, count, env=(), spaces=()):
    """Yields the machines, and the path of an ssh configuration that trusts them."""
    user_key, port, network = make_key(folder / "user-key"), free_port(), _CABLED if spaces else "127.0.0."
    prefixes = spaces or [()] * count
    machines = [Machine(folder / f"machine{n}", f"{network}{n + 1}", port, prefixes[n]) for n in range(count)]
    try:
        with (folder / "known_hosts").open("w") as known:
            for machine in machines:
                known.write(f"[{machine.address}]:{port} {make_key(machine.root / 'etc/ssh/ssh_host_ed25519_key')}")
                machine.start(user_key, env)
                machine.host = f"{getpass.getuser()}@{machine.address}:{port}"
        lines = f"IdentityFile {folder}/user-key", f"UserKnownHostsFile {folder}/known_hosts"
        config = Path(client_config(folder / "ssh_config", *lines))
        if spaces:  # The first word on a host counts.
            dial = f"ProxyCommand {shlex.join([*spaces[0], sys.executable, '-Ic', _DIAL])} %h %p"
            config.write_text(f"Host {network}*\n{dial}\nProxyUseFdpass yes\n{config.read_text()}")
        yield machines, str(config)
    finally:
        for machine in machines:
            machine.power_off()
