"""Lists and reads NVIDIA's GPUs through NVML. A reading that fails is left out, and never reported as 0."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

_UNIFIED = re.compile(r"\b(GB10|Orin|Thor|Tegra|Xavier)\b")
_REASONS = {"hot": 0x20 | 0x40, "capped": 0x4, "braked": 0x8 | 0x80}  # NVML's bits.


class Card(NamedTuple):
    """A GPU, or a MIG instance of one."""

    key: str
    name: str
    uuid: str
    parent: str  # The UUID of an instance's GPU.
    memory: int | None
    shared: bool  # Its memory is the machine's RAM.


class Gpus:
    def __init__(self) -> None:
        self.cards: list[Card] = []
        self.absence = ""  # Why there are none.
        self._handles: list[tuple[Any, Any]] = []  # Each card's handle, and that of its physical GPU.
        try:
            import pynvml
        except ImportError:
            self.absence = "the nvidia-ml-py package is not installed"
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.absence = {
                pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
                pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
                pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA driver and its library differ until a reboot",
            }.get(error.value, f"NVML says: {error}")
            return
        for index in range(count):
            if (handle := self._query("HandleByIndex", index)) is not None:
                self._add(f"gpu{index}", handle)
        self.absence = "" if self.cards else "the NVIDIA driver shows no GPU"

    def read(self, pids: Collection[int]) -> dict[str, float]:
        found: dict[str, float] = {}
        for card, (handle, gpu) in zip(self.cards, self._handles, strict=True):
            values = self._health(gpu)
            if rates := self._query("UtilizationRates", handle):
                values["use"] = rates.gpu / 100
            if not card.shared and (memory := self._query("MemoryInfo", handle)):
                values["memory"] = memory.used
            # In a container these are the host's ids, so a process that is not listed may still be there.
            processes = self._query("ComputeRunningProcesses", handle) or ()
            own = [each.usedGpuMemory for each in processes if each.pid in pids]
            if own and None not in own:
                values["own"] = sum(own)
            found |= {f"{card.key}.{name}": value for name, value in values.items()}
        return found

    def _health(self, gpu: Any) -> dict[str, float]:
        values = {}
        if (milliwatts := self._query("PowerUsage", gpu)) is not None:
            values["power"] = milliwatts / 1000
        if (degrees := self._query("Temperature", gpu, self._nvml.NVML_TEMPERATURE_GPU)) is not None:
            values["temperature"] = degrees
        if (reasons := self._query("CurrentClocksThrottleReasons", gpu)) is not None:
            values |= {name: float(bool(reasons & bits)) for name, bits in _REASONS.items()}
        clock, most = (self._query(name, gpu, self._nvml.NVML_CLOCK_SM) for name in ("ClockInfo", "MaxClockInfo"))
        if clock and most:
            values["clock"] = clock / most
        return values

    def _add(self, key: str, gpu: Any) -> None:
        instances = []
        if (self._query("MigMode", gpu) or [0])[0] == self._nvml.NVML_DEVICE_MIG_ENABLE:
            slots = range(self._query("MaxMigDeviceCount", gpu) or 0)
            instances = [(f"{key}-{slot}", self._query("MigDeviceHandleByIndex", gpu, slot)) for slot in slots]
            instances = [(name, handle) for name, handle in instances if handle is not None]
        for name, handle in instances or [(key, gpu)]:
            model = self._query("Name", handle) or "NVIDIA GPU"
            memory = self._query("MemoryInfo", handle)
            shared = bool(_UNIFIED.search(model))
            parent = self._query("UUID", gpu) or "" if instances else ""
            total = memory.total if memory and not shared else None
            self.cards.append(Card(name, model, self._query("UUID", handle) or "", parent, total, shared))
            self._handles.append((handle, gpu))

    def _query(self, name: str, *args: Any) -> Any:
        """None if the reading fails. MIG, WSL and unified memory each lack some readings, with varying errors."""
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{name}")(*args)
        except (self._nvml.NVMLError, UnicodeError, AttributeError):
            return None


def visible(cards: Sequence[Card], environment: Mapping[str, str], uuids: Sequence[str]) -> dict[str, int | None]:
    """The keys of the cards that CUDA can see, each with its CUDA index if that is known.

    NVML lists all cards, in its own order. `uuids` are those that CUDA reports once it has started, and are decisive.
    """
    if uuids and all(matches := [_find(cards, uuid) for uuid in uuids]):
        return {card.key: number for number, card in enumerate(matches) if card}
    # CUDA puts the fastest first, so among different models its numbers may not be NVML's.
    gpus = [card.key.partition("-")[0] for card in cards]
    same_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.name for card in cards}) < 2
    if "CUDA_VISIBLE_DEVICES" not in environment:
        whole = same_order and not any(card.parent for card in cards)
        return {card.key: number if whole else None for number, card in enumerate(cards)}
    found: dict[str, int | None] = {}
    for word in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if word.isdecimal() and not same_order:
            return dict.fromkeys(card.key for card in cards)
        if word.isdecimal():
            card = cards[gpus.index(f"gpu{int(word)}")] if f"gpu{int(word)}" in gpus else None
        else:
            card = _find(cards, word) if word.startswith(("GPU-", "MIG-")) else None
        if card is None:  # CUDA stops at the first entry that is wrong.
            break
        found.setdefault(card.key, len(found))
    return found


def _find(cards: Sequence[Card], uuid: str) -> Card | None:
    """Finds a card by a prefix of its UUID. An older MIG id is the GPU's, with the instance's numbers after a slash."""

    def bare(text: str) -> str:
        return text.removeprefix("MIG-").removeprefix("GPU-").partition("/")[0]

    found = [card for card in cards if any(bare(each).startswith(bare(uuid)) for each in (card.uuid, card.parent))]
    return found[0] if len(found) == 1 and bare(uuid) else None
