"""Gathers what the launch form shows: a region's instance types, and a launch's cost and checks."""

from dataclasses import dataclass

from dlnb.core.errors import Error
from dlnb.workers.aws import catalog, preflight, prices
from dlnb.workers.aws.account import Account
from dlnb.workers.aws.request import Request
from dlnb.workers.state import cluster_record


@dataclass(frozen=True)
class Catalog:
    kinds: list[catalog.InstanceType]
    prices: dict[str, float]  # On demand.


@dataclass(frozen=True)
class Review:
    quote: prices.Quote
    seconds: float
    disk: int
    spot: bool
    # Whether each check passed (None if unknown), its name, and its finding.
    checks: list[tuple[bool | None, str, str]]

    @property
    def passed(self) -> bool:
        return all(passed is not False for passed, _, _ in self.checks)


def initial_choices(profile: str | None, region: str | None) -> tuple[str | None, str, list[str]]:
    """The profile and the region to begin with, and all regions."""
    account = Account(profile, region)
    region = account.region or "us-east-1"
    return account.profile, region, sorted({region, *account.regions()})


def catalog_of(profile: str | None, region: str) -> Catalog:
    account = Account(profile, region)
    account.credentials()
    return Catalog(catalog.kinds(account), prices.on_demand(account))


def review(request: Request) -> Review:
    account = Account(request.profile, request.region)
    checks: list[tuple[bool | None, str, str]] = [(True, "Credentials", f"account {account.number}")]
    plan = preflight.plan_launch(account, request.order)
    try:
        preflight.check_permission(account, plan)
        checks.append((True, "Permission", "may launch"))
    except Error as error:
        checks.append((False, "Permission", str(error)))
    if cluster_record.named(request.name):
        again = "If it is still up, it is used again. If it has stopped with results, fetch those first"
        checks.append((None, "Name", f"{request.name} was launched before. {again}"))
    else:
        try:
            preflight.check_name(account, request.name)
        except Error as error:
            as_flags = str(error).replace("`name`", "--name").replace("`fetch=False`", "--fetch off")
            checks.append((False, "Name", as_flags))
        try:
            left = preflight.check_quota(account, plan)
            checks.append((True if left else None, "Quota", left or "unknown, so the launch will tell"))
        except Error as error:
            checks.append((False, "Quota", str(error)))
    quote = preflight.quote(account, plan, request.max_time)
    return Review(quote, request.max_time, plan.disk, request.order.spot, checks)
