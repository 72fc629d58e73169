"""Lets a job's workers agree on failures, retries and the job's end, while no notebook is connected.

Worker 0 listens while the job runs and relays every message to all workers, so each reaches the same conclusion. A
message is JSON, is accepted only after the job's token, and can't start anything.
"""

import contextlib
import hmac
import json
import socket
import time
from typing import Any

_JOIN_TIMEOUT = 120.0  # Seconds. All queues advance together, so a later worker is not coming.


class _Peer:
    def __init__(self, link: socket.socket) -> None:
        self.link, self.worker, self._rest = link, -1, b""
        link.settimeout(10)
        # With keepalive, the operating system notices a machine that has vanished.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"KEEPIDLE": 10, "KEEPINTVL": 5, "KEEPCNT": 10, "USER_TIMEOUT": 60_000}.items():
            if hasattr(socket, f"TCP_{name}"):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `receive` will notice the closed connection.
            self.link.settimeout(10)
            self.link.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """Returns the messages that have arrived, or None once the peer has gone."""
        try:
            self.link.setblocking(False)
            if not (more := self.link.recv(1 << 16)) or len(self._rest) > 1 << 20:
                return None
            *lines, self._rest = (self._rest + more).split(b"\n")
            return [dict(json.loads(line)) for line in lines]
        except BlockingIOError:
            return []
        except (OSError, ValueError, TypeError):
            return None


class JobSync:
    def __init__(self, plan: dict[str, Any] | None) -> None:
        """`plan` says how to reach worker 0. Without one, this worker runs the job alone."""
        self._plan = plan or {"worker": 0, "size": 1}
        self.worker, self.size = self._plan["worker"], self._plan["size"]
        self._messages: list[dict[str, Any]] = []
        self._unsent: list[dict[str, Any]] = []
        self._peers: list[_Peer] = []
        self._joined, self._gone = {self.worker}, set[int]()
        self._limit = time.monotonic() + _JOIN_TIMEOUT
        self._server: socket.socket | None = None
        if self.size > 1 and self.worker == 0:
            self._server = listen(self._plan["address"], self._plan["port"])

    def send(self, phase: int, message: dict[str, Any]) -> None:
        """Reports this worker's outcome of a phase. Only its first report in each phase counts."""
        self._unsent.append(message | {"turn": phase, "worker": self.worker})
        self.poll()

    def received(self, phase: int) -> dict[int, dict[str, Any]]:
        """Each worker's report for a phase. A worker that has gone without a report counts as lost."""
        self.poll()
        messages = {message["worker"]: message for message in reversed(self._messages) if message.get("turn") == phase}
        lost = {n: {"status": "lost", "reason": f"Worker {n} has gone.", "at": time.time()} for n in self._gone}
        return lost | messages

    def senders(self) -> set[int]:
        return {message["worker"] for message in self._messages}

    def poll(self) -> None:
        if self.worker == 0:
            self._poll_as_leader()
        else:
            self._poll_as_follower()

    def _poll_as_leader(self) -> None:
        with contextlib.suppress(OSError):
            while self._server:
                self._peers.append(_Peer(self._server.accept()[0]))
        news, self._unsent = self._unsent, []
        for peer in self._peers.copy():
            messages = peer.receive()
            if messages and peer.worker < 0:
                messages = messages[1:] if self._admit(peer, messages[0]) else None
            if messages is None:
                self._peers.remove(peer)
                peer.link.close()
            news += [{"gone": peer.worker}] if messages is None and peer.worker > 0 else messages or []
        if time.monotonic() > self._limit:
            news += [{"gone": worker} for worker in set(range(self.size)) - self._joined - self._gone]
        for message in news:
            self._record(message)
            for peer in self._peers:
                if peer.worker > 0:
                    peer.send(message)

    def _admit(self, peer: _Peer, message: dict[str, Any]) -> bool:
        if not hmac.compare_digest(ascii(message.get("token")), ascii(self._plan["token"])):
            return False
        peer.worker = message["worker"]
        self._joined.add(peer.worker)
        for earlier in self._messages:
            peer.send(earlier)
        return True

    def _poll_as_follower(self) -> None:
        if 0 not in self._joined and time.monotonic() < self._limit:
            try:
                self._peers = [_Peer(socket.create_connection((self._plan["address"], self._plan["port"]), 1))]
            except OSError:
                return
            self._peers[0].send({"token": self._plan["token"], "worker": self.worker})
            self._joined.add(0)
        for message in self._unsent:
            self._record(message)
            for leader in self._peers:
                leader.send(message)
        self._unsent = []
        messages = self._peers[0].receive() if self._peers else None
        for message in [{"gone": n} for n in range(self.size) if n != self.worker] if messages is None else messages:
            self._record(message)

    def _record(self, message: dict[str, Any]) -> None:
        if "gone" in message:
            self._gone.add(message["gone"])
        else:
            self._messages.append(message)

    def close(self) -> None:
        for link in filter(None, [self._server, *(peer.link for peer in self._peers)]):
            link.close()


def listen(address: str, port: int) -> socket.socket:
    server = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    server.setblocking(False)
    return server
