"""A real sshd on loopback, as a machine with a home of its own."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil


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
    """With it, ssh can't reach anything but loopback."""
    path.write_text("\n".join(["Host * !127.*", "ProxyCommand false", "Host *", "IdentityAgent none", *lines, ""]))
    return str(path)


class Machine:
    def __init__(self, root, address, port):
        self.root, self.address, self.port = root, address, port
        self.env = {"HOME": str(root / "home"), "DLNB_GUARD": str(root / "var/lib/dlnb")}
        self._sshd = None
        for folder in ("home", "etc/ssh"):
            (root / folder).mkdir(parents=True, exist_ok=True)

    def start(self, authorized, env=()):
        (self.root / "authorized").write_text(authorized)
        lines = [
            f"ListenAddress {self.address}:{self.port}",
            *(f"HostKey {key}" for key in self.root.glob("etc/ssh/ssh_host_*_key")),
            f"AuthorizedKeysFile {self.root}/authorized",
            "SetEnv " + " ".join(f"{name}={value}" for name, value in (self.env | dict(env)).items()),
            *("PidFile none", "StrictModes no", "UsePAM no", "PasswordAuthentication no", "MaxStartups 100"),
            "Subsystem sftp internal-sftp",
        ]
        (self.root / "sshd_config").write_text("\n".join(lines) + "\n")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        log = self.root / "sshd.log"
        log.unlink(missing_ok=True)
        self._sshd = subprocess.Popen([program(), "-D", "-f", self.root / "sshd_config", "-E", log])
        while not (log.exists() and "listening" in log.read_text()):
            assert self._sshd.poll() is None, log.read_text()
            time.sleep(0.01)

    def processes(self, word=""):
        """Those that were started on this machine, and have `word` in their command."""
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
def hosts(folder, count, env=()):
    """Yields the machines, and the path of an ssh configuration that trusts them."""
    user_key, port = make_key(folder / "user-key"), free_port()
    machines = [Machine(folder / f"machine{n}", f"127.0.0.{n + 1}", port) for n in range(count)]
    try:
        with (folder / "known_hosts").open("w") as known:
            for machine in machines:
                known.write(f"[{machine.address}]:{port} {make_key(machine.root / 'etc/ssh/ssh_host_ed25519_key')}")
                machine.start(user_key, env)
                machine.host = f"{getpass.getuser()}@{machine.address}:{port}"
        lines = f"IdentityFile {folder}/user-key", f"UserKnownHostsFile {folder}/known_hosts"
        yield machines, client_config(folder / "ssh_config", *lines)
    finally:
        for machine in machines:
            machine.power_off()
