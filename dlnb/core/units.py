"""Durations, sizes and counts, as people type and read them."""

import math
import re
import time

from dlnb.core.errors import BadValue

_UNITS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_PART = r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"


def parse_duration(text: str) -> float:
    """Seconds in a text such as '90s', '1h30m' or '2 min'."""
    parts = re.findall(_PART, text.lower())
    if not re.fullmatch(f"(?:{_PART})+", text.lower()) or any(unit not in _SECONDS for _, unit in parts):
        raise BadValue(f"{text!r} is not a duration. Write it like 90s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(text: str) -> int:
    """Bytes in a text such as '2GB', '2 GiB' or '512mb'."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?b?|b)\s*", text.lower())
    if not match:
        raise BadValue(f"{text!r} is not a size. Write it like 512MB, 2GB or 2GiB.")
    return round(float(match[1]) * math.pow(1024 if match[3] else 1000, " kmgt".index(match[2] or " ")))


def format_size(size: float, up: bool = False) -> str:
    """Bytes to three digits. `up` rounds up, for a figure that the user will type back as a limit."""
    if size < 1000:
        return f"{math.ceil(size)} B"
    unit = 10 ** (int(math.log10(size)) - 2)
    size = (math.ceil if up else round)(size / unit) * unit
    power = min(4, int(math.log10(size)) // 3)
    return f"{size / 1000**power:g} {'kMGT'[power - 1]}B"


def format_duration(seconds: float) -> str:
    if 0 < seconds < 1e-4:
        return f"{max(seconds * 1e6, 0.001):.2g} µs".replace("1e+02", "100")
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_span(seconds: float) -> str:
    """A limit or an age, to the minute: 30 min, 8 h, 1 h 30 min."""
    hours, minutes = divmod(max(0, round(seconds / 60)), 60)
    return " ".join([f"{hours} h"] * (hours > 0) + [f"{minutes} min"] * (minutes > 0 or not hours))


def format_moment(seconds: float) -> str:
    """A Unix time in the local time zone. The date is included unless it is today."""
    today = time.localtime(seconds)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M %Z" if today else "%H:%M %Z on %d %b", time.localtime(seconds))


def format_dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.{3 if 0.0005 <= amount < 0.995 else 2}f}"


def format_count(count: float) -> str:
    """A rounded count: 950, 12.3k, 1.5M."""
    for size, suffix in [(1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("tch", "ss")) else "s")
