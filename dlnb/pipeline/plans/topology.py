"""The processes of a distributed run as the planner sees them: their devices, and the links between them."""

from dataclasses import dataclass
from typing import NamedTuple


class Link(NamedTuple):
    latency: float  # Seconds.
    bandwidth: float  # Bytes a second.

    def seconds(self, size: float) -> float:
        return 2 * self.latency + size / self.bandwidth  # Two messages: the shapes, and then the data.


class RankInfo(NamedTuple):
    name: str
    device: str
    pool: str  # The same for ranks that share their memory.
    free: int
    slowness: float = 1.0  # Its time for some work, divided by the time on the device that the planner measures on.


@dataclass(frozen=True)
class Topology:
    ranks: tuple[RankInfo, ...]  # By rank.
    links: tuple[Link, ...]  # From each rank to the next.
    local: bool  # The ranks use this machine's devices, so the planner can measure on them.

    def link_among(self, *ranks: int) -> Link:
        """The link among `ranks`. Only neighbours are measured, so it is the worst of the links between them."""
        between = self.links[min(ranks) : max(ranks)]
        if not between:
            return Link(0.0, float("inf"))
        return Link(max(link.latency for link in between), min(link.bandwidth for link in between))
