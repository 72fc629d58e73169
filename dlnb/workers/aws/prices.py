"""Works out what a cluster costs, in US dollars. A price that AWS doesn't give is None, and never a guess."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from dlnb.core.errors import Error
from dlnb.core.units import format_dollars
from dlnb.workers.aws.account import Account
from dlnb.workers.state.cluster_record import InstanceSpec

_ADDRESS = 0.005  # The hourly price of a public IPv4 address.
_HOURS_IN_A_MONTH = 730
_GP3 = {"productFamily": "Storage", "volumeApiName": "gp3"}
_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


@dataclass(frozen=True)
class Quote:
    hourly: float | None
    ceiling: float | None  # The cost of all of max_time at the on-demand price, to which a spot price can rise.
    without: str  # What the figures leave out.
    monthly: float | None  # For one instance's disks, which are billed while it is stopped too.

    def while_stopped(self) -> str:
        cost = f"costs {format_dollars(self.monthly)} a month" if self.monthly else "is billed"
        return f"A worker that holds results stops at its limits, and its disk then {cost} until you fetch them."


def quote(account: Account, order: InstanceSpec, disk: int, seconds: float) -> Quote:
    """`disk` is the GB of one instance's disks, and `seconds` is its max_time."""
    regular = on_demand(account, order.type).get(order.type)
    now = _spot(account, order.type) if order.spot else regular
    gb = _products(account, "volumeApiName", _GP3).get("gp3")  # The monthly price of a GB.
    extra = disk * (gb or 0) / _HOURS_IN_A_MONTH + (0 if order.private else _ADDRESS)
    hourly = None if now is None else order.count * (now + extra)
    ceiling = None if regular is None else order.count * (max(regular, now or 0) + extra) * seconds / 3600
    left_out = ["disks"] * (gb is None) + ["CPU credits"] * (order.type[0] == "t" and order.type[1].isdigit())
    return Quote(hourly, ceiling, " and ".join(filter(None, [", ".join(left_out), "data transfer"])), gb and disk * gb)


def on_demand(account: Account, kind: str | None = None) -> dict[str, float]:
    """The hourly on-demand price of one instance type, or of all."""
    return _products(account, "instanceType", _LINUX | ({"instanceType": kind} if kind else {}))


def _spot(account: Account, kind: str) -> float | None:
    """The spot price in the most expensive zone, since the launch may end up in any zone."""
    asked: dict[str, Any] = {"InstanceTypes": [kind], "ProductDescriptions": ["Linux/UNIX"]}
    try:
        history = account.call("ec2", "DescribeSpotPriceHistory", StartTime=datetime.now(UTC), **asked)
    except Error:
        return None
    return max((float(each["SpotPrice"]) for each in history["SpotPriceHistory"]), default=None)


def _products(account: Account, by: str, terms: dict[str, str]) -> dict[str, float]:
    terms = terms | {"regionCode": account.region}
    filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in terms.items()]
    asked: dict[str, Any] = {"ServiceCode": "AmazonEC2", "Filters": filters, "MaxResults": 100}
    try:
        products = account.every("pricing", "GetProducts", "PriceList", "us-east-1", **asked)
    except Error:
        return {}
    found: dict[str, float] = {}
    for product in map(json.loads, products):
        offers = product.get("terms", {}).get("OnDemand", {}).values()
        dimensions = [each for offer in offers for each in offer["priceDimensions"].values()]
        rates = [float(each["pricePerUnit"].get("USD", 0)) for each in dimensions]
        name = product["product"]["attributes"].get(by, "")
        if max(rates, default=0) > 0:  # AWS lists a price of 0 for a type that is not offered this way.
            found[name] = max(found.get(name, 0), *rates)
    return found
