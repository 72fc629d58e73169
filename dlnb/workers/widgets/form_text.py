"""The launch form's texts: the list of types, the cost and the checks, and the equivalent code."""

import inspect
from html import escape
from typing import Any

from dlnb.core.units import format_dollars, format_span
from dlnb.ui.drawing import markup
from dlnb.workers import api
from dlnb.workers.aws.catalog import InstanceType
from dlnb.workers.launch.ec2_review import Catalog, Review
from dlnb.workers.protocol.hide_secrets import without_logins


def _columns(name: str, gpus: str, cpus: str, memory: str, price: str) -> str:
    """Formats a row with no-break spaces, since an HTML select collapses ordinary ones."""
    return f"{name:<13} {price:>7} {gpus:<15} {cpus:>5} {memory:>7}".replace(" ", "\N{NO-BREAK SPACE}")


_TITLES = _columns("type", "GPUs", "vCPUs", "RAM GiB", "an hour")
HEADER = f'<div class="dlnb-columns" style="opacity:0.72;padding-left:5px;overflow:hidden">{escape(_TITLES)}</div>'


def _gpus(kind: InstanceType) -> str:
    return f"{kind.gpus} \N{MULTIPLICATION SIGN} {kind.gpu} {kind.gpu_memory / 1024:.0f} GiB" if kind.gpus else "none"


def options(catalog: Catalog, search: str) -> list[tuple[str, str]]:
    """The instance types that match the search: those with NVIDIA GPUs first, and then by price."""

    def matches(kind: InstanceType) -> bool:
        text = f"{kind.name} {kind.architecture} " + (f"{_gpus(kind)} gpus" if kind.gpus else "cpu")
        return all(word in text.lower() for word in search.lower().split())

    def order(kind: InstanceType) -> tuple[Any, ...]:
        ordinary = kind.nvidia and kind.architecture == "x86_64" and not kind.shared
        price = catalog.prices.get(kind.name, 1e9)
        return kind.name != search.strip(), not ordinary, not kind.gpus, price, kind.cpus, kind.name

    def label(kind: InstanceType) -> str:
        price = format_dollars(catalog.prices.get(kind.name))
        return _columns(kind.name, _gpus(kind), str(kind.cpus), f"{kind.memory / 1024:g}", price)

    return [(label(kind), kind.name) for kind in sorted(filter(matches, catalog.kinds), key=order)]


def review(found: Review, code: str) -> str:
    quote = found.quote
    at_most = f"at most, in {format_span(found.seconds)}"
    cost = [("per hour", format_dollars(quote.hourly)), (at_most, format_dollars(quote.ceiling))]
    without = f"With {found.disk} GB of disk each. Without {quote.without}." if quote.hourly or quote.ceiling else ""
    checks = "".join(markup.check(*each) for each in found.checks)
    unknown = "AWS gave no price. It needs the permission pricing:GetProducts."
    spot = "A spot worker terminates at its limits, and results that are not fetched by then are lost."
    remarks = markup.small(without or unknown) + markup.small(spot if found.spot else quote.while_stopped())
    return markup.result(markup.figures(cost) + remarks + checks + markup.code(code))


def line_of_code(out: str, arguments: dict[str, Any]) -> str:
    """The Python call that does the same launch, without default arguments and without the values in `env`."""
    words = [repr(arguments["type"])]
    for name, parameter in list(inspect.signature(api.ec2).parameters.items())[1:]:
        value = arguments.get(name, parameter.default)
        if name == "env" and value:
            words.append("env={" + ", ".join(f"{key!r}: ..." for key in value) + "}")
        elif value != parameter.default:
            words.append(f"{name}={value!r}")
    return without_logins(f"{out} = dlnb.workers.ec2({', '.join(words)})")
