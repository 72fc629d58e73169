"""Checks the arguments of a launch, as far as can be done without AWS."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from dlnb.core.checks import whole
from dlnb.core.errors import BadType, BadValue
from dlnb.core.units import parse_duration, parse_size
from dlnb.workers.state import cluster_record
from dlnb.workers.state.cluster_record import InstanceSpec
from dlnb.workers.transport import ssh_command


@dataclass(frozen=True)
class Request:
    order: InstanceSpec
    name: str
    idle: float
    max_time: float
    profile: str | None
    region: str | None
    allow_from: str | None
    defaulted: tuple[str, ...] = ()


def of(given: Mapping[str, Any]) -> Request:
    """Builds the request from the arguments of `dlnb.workers.ec2`."""
    ssh_command.require("ssh", "ssh-keygen")
    order, name, region = _order(given), given.get("name"), given.get("region")
    if name is None:  # The same arguments give the same name, so a cell that runs again finds its cluster.
        name = order.type.replace(".", "-") + f"-x{order.count}" * (order.count > 1) + "-spot" * order.spot
    if region is not None and not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-\d+", str(region)):
        raise BadValue(f"`region` is written like us-east-1; got {region!r}.")
    limits = seconds("idle", given["idle"], least=1), seconds("max_time", given["max_time"], least=5)
    allowed = None if given.get("allow_from") is None else network_of(given["allow_from"])
    defaulted = tuple(limit for limit in ("idle", "max_time") if isinstance(given[limit], cluster_record.DefaultLimit))
    return Request(order, cluster_record.check_name(name), *limits, given.get("profile"), region, allowed, defaulted)


def _order(given: Mapping[str, Any]) -> InstanceSpec:
    chosen = {name: given[name] for name in InstanceSpec.__dataclass_fields__ if name in given}
    chosen.update(type=str(given["type"]).strip().lower(), disk=_gigabytes(given.get("disk")))
    chosen["count"] = whole("count", given["count"])
    order = InstanceSpec(**chosen)
    if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", order.type):
        raise BadValue(f"{given['type']!r} is not an instance type. Write it like g5.xlarge. %ec2 lists them.")
    for name, value in {"spot": order.spot, "private": order.private}.items():
        if not isinstance(value, bool):
            raise BadType(f"`{name}` is True or False; got {value!r}.")
    for name, prefix, text in [("image", "ami", order.image), ("subnet", "subnet", order.subnet)]:
        if text is not None and not re.fullmatch(rf"{prefix}-[0-9a-f]+", str(text)):
            raise BadValue(f"`{name}` is an id such as {prefix}-0a1b2c3d; got {text!r}.")
    if order.instance_profile is not None and not re.fullmatch(r"[\w+=,.@:/-]+", str(order.instance_profile)):
        raise BadValue(f"`instance_profile` is a name or an ARN; got {order.instance_profile!r}.")
    return order


def _gigabytes(disk: Any) -> int | None:
    if disk is None:
        return None
    size = int(disk) if str(disk).isdecimal() else math.ceil(parse_size(str(disk).lower().replace("ib", "b")) / 1e9)
    if not 1 <= size <= 65_536:
        raise BadValue(f"`disk` is a number of GB, or a size such as 200GB; got {disk!r}.")
    return size


def seconds(name: str, given: Any, least: float) -> float:
    """Parses a duration. `least` is its minimum in minutes, since a machine needs that long to start."""
    if not isinstance(given, str | timedelta):
        raise BadType(f"`{name}` is a duration with its unit, such as 30m or 8h; got {given!r}.")
    try:
        found = given.total_seconds() if isinstance(given, timedelta) else parse_duration(given)
    except BadValue as error:
        raise BadValue(f"`{name}`: {error}") from None
    if found < 60 * least:
        raise BadValue(f"`{name}` must be at least {least:g} min; got {given}.")
    return found


def network_of(given: Any) -> str:
    try:
        network = ipaddress.IPv4Network(str(given).strip(), strict=False)
    except ValueError:
        raise BadValue(f"`allow_from` is an IPv4 address or a range such as 203.0.113.0/24; got {given!r}.") from None
    if network.prefixlen < 8:
        raise BadValue(f"`allow_from` would open SSH to much of the internet ({network}). Give your own address.")
    return str(network)
