"""The processes of a distributed run as the planner sees them: their devices, and the links between them."""

from dataclasses import dataclass
from typing import NamedTuple


class Link(NamedTuple):
    latency: float  # Seconds.
    bandwidth: float  # Bytes a second.

    def seconds(self, size: float) -> float:
        return 2 * self.latency + size / self.bandwidth  # The shapes go first.


class RankInfo(NamedTuple):
    name: str
    device: str
    pool: str  # The same for seats that share their memory.
    free: int
    slowness: float = 1.0  # Beside the device of the trials.


@dataclass(frozen=True)
class Topology:
    seats: tuple[RankInfo, ...]  # By rank.
    links: tuple[Link, ...]  # From each seat to the next.
    local: bool  # The seats are this machine's devices, so trials run on them.

    def among(self, *ranks: int) -> Link:
        """Only neighbours are measured, and the worst of the links between stands for a longer one."""
        between = self.links[min(ranks) : max(ranks)]
        if not between:
            return Link(0.0, float("inf"))
        return Link(max(link.latency for link in between), min(link.bandwidth for link in between))
