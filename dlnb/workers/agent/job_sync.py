"""How the workers of one job agree while no notebook is there: on a failure, a retry, and the end.

Worker 0 listens, for as long as the job runs, and repeats every word to all. So all hear the same words, and each
draws the same conclusion. A word is JSON, counts only after the job's token, and can't start anything.
"""

import contextlib
import hmac
import json
import socket
import time
from typing import Any

_JOINING = 120.0  # Seconds. The queues move in step, so a worker that takes longer is not coming.


class _Peer:
    def __init__(self, link: socket.socket) -> None:
        self.link, self.worker, self._rest = link, -1, b""
        link.settimeout(10)
        # The kernel notices a machine that has vanished, whatever its processes are doing.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"KEEPIDLE": 10, "KEEPINTVL": 5, "KEEPCNT": 10, "USER_TIMEOUT": 60_000}.items():
            if hasattr(socket, f"TCP_{name}"):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    def tell(self, word: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `hear` finds out.
            self.link.settimeout(10)
            self.link.sendall(json.dumps(word).encode() + b"\n")

    def hear(self) -> list[Any] | None:
        """None once it has gone."""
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


class Gang:
    def __init__(self, plan: dict[str, Any] | None) -> None:
        """Without a plan, this worker is alone."""
        self._plan = plan or {"worker": 0, "size": 1}
        self.worker, self.size = self._plan["worker"], self._plan["size"]
        self._words: list[dict[str, Any]] = []
        self._unsent: list[dict[str, Any]] = []
        self._peers: list[_Peer] = []
        self._joined, self._gone = {self.worker}, set[int]()
        self._limit = time.monotonic() + _JOINING
        self._server: socket.socket | None = None
        if self.size > 1 and self.worker == 0:
            self._server = listen(self._plan["address"], self._plan["port"])

    def say(self, turn: int, word: dict[str, Any]) -> None:
        """The first word in a turn stands."""
        self._unsent.append(word | {"turn": turn, "worker": self.worker})
        self.poll()

    def heard(self, turn: int) -> dict[int, dict[str, Any]]:
        """By worker. One that has gone is said to be lost."""
        self.poll()
        words = {word["worker"]: word for word in reversed(self._words) if word.get("turn") == turn}
        lost = {n: {"status": "lost", "reason": f"Worker {n} has gone.", "at": time.time()} for n in self._gone}
        return lost | words

    def speakers(self) -> set[int]:
        return {word["worker"] for word in self._words}

    def poll(self) -> None:
        if self.worker == 0:
            self._lead()
        else:
            self._follow()

    def _lead(self) -> None:
        with contextlib.suppress(OSError):
            while self._server:
                self._peers.append(_Peer(self._server.accept()[0]))
        news, self._unsent = self._unsent, []
        for peer in self._peers.copy():
            words = peer.hear()
            if words and peer.worker < 0:
                words = words[1:] if self._admit(peer, words[0]) else None
            if words is None:
                self._peers.remove(peer)
                peer.link.close()
            news += [{"gone": peer.worker}] if words is None and peer.worker > 0 else words or []
        if time.monotonic() > self._limit:
            news += [{"gone": worker} for worker in set(range(self.size)) - self._joined - self._gone]
        for word in news:
            self._take(word)
            for peer in self._peers:
                if peer.worker > 0:
                    peer.tell(word)

    def _admit(self, peer: _Peer, word: dict[str, Any]) -> bool:
        if not hmac.compare_digest(ascii(word.get("token")), ascii(self._plan["token"])):
            return False
        peer.worker = word["worker"]
        self._joined.add(peer.worker)
        for earlier in self._words:
            peer.tell(earlier)
        return True

    def _follow(self) -> None:
        if 0 not in self._joined and time.monotonic() < self._limit:
            try:
                self._peers = [_Peer(socket.create_connection((self._plan["address"], self._plan["port"]), 1))]
            except OSError:
                return
            self._peers[0].tell({"token": self._plan["token"], "worker": self.worker})
            self._joined.add(0)
        for word in self._unsent:
            self._take(word)
            for leader in self._peers:
                leader.tell(word)
        self._unsent = []
        words = self._peers[0].hear() if self._peers else None
        for word in [{"gone": n} for n in range(self.size) if n != self.worker] if words is None else words:
            self._take(word)

    def _take(self, word: dict[str, Any]) -> None:
        if "gone" in word:
            self._gone.add(word["gone"])
        else:
            self._words.append(word)

    def close(self) -> None:
        for link in filter(None, [self._server, *(peer.link for peer in self._peers)]):
            link.close()


def listen(address: str, port: int) -> socket.socket:
    server = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    server.setblocking(False)
    return server
