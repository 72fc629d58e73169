"""Lists the TPUs that can be rented, by Google Cloud's names."""

from dataclasses import dataclass
from typing import Any

from dlnb.core.errors import BadValue, suggest


@dataclass(frozen=True)
class Target:
    """The figures are for one device. A device is a chip, except on v2, v3 and tpu7x, where it is half a chip."""

    name: str
    devices: int
    topology: str
    capacity: int  # Bytes that the compiler may use.
    peak: float  # FLOPs a second, in bfloat16.
    bandwidth: float  # Bytes a second.


_FLAT = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_PAIRED = {chips: _FLAT[chips] for chips in (4, 16, 64, 128, 256)}
# The topology for each number of chips; what a chip counts in the name; devices in a chip; then for one device,
# its GiB of memory, its peak FLOPs a second, and its bandwidth.
_GENERATIONS = {
    "v2": (_PAIRED, 2, 2, 7.48, 23e12, 358e9),
    "v3": (_PAIRED, 2, 2, 15.48, 70e12, 450e9),
    "v4": (_CUBIC, 2, 1, 30.75, 275e12, 1230e9),
    "v5e": (_FLAT, 1, 1, 15.75, 197e12, 820e9),
    "v5p": (_CUBIC, 2, 1, 95.74, 459e12, 2765e9),
    "v6e": (_FLAT, 1, 1, 31.25, 920e12, 1640e9),
    "tpu7x": (_CUBIC, 2, 2, 94.75, 1155e12, 3700e9),
}
TARGETS = {
    name: Target(name, chips * devices, f"{generation}:{shape}", round(size * 2**30), peak, bandwidth)
    for generation, (shapes, counted, devices, size, peak, bandwidth) in _GENERATIONS.items()
    for chips, shape in shapes.items()
    for name in [f"{generation}-{chips * counted}"]
}
DEFAULT = "v5e-8"


def normalise(name: str) -> str:
    return name.strip().lower().replace("v5litepod", "v5e").replace("v5lite", "v5e").replace("v7x", "tpu7x")


def find(name: Any) -> Target:
    if isinstance(name, str) and normalise(name) in TARGETS:
        return TARGETS[normalise(name)]
    sizes = {
        generation: [each.partition("-")[2] for each in TARGETS if each.startswith(f"{generation}-")]
        for generation in _GENERATIONS
    }
    known = "; ".join(f"{generation}-{', -'.join(each)}" for generation, each in sizes.items())
    raise BadValue(f"There is no target {name!r:.60}.{suggest(normalise(str(name)), TARGETS)}\nKnown: {known}.")
