"""Finds dlnb's instances and security groups by their tags, which are set by the call that creates them."""

import contextlib
import math
from typing import Any

from dlnb.workers.aws.account import Account

CLUSTER, NAME, DEADLINE, HOURLY = "dlnb:cluster", "dlnb:name", "dlnb:deadline", "dlnb:hourly"
COUNT = "dlnb:count"  # The number of instances launched. HOURLY is the price of all of them.
MONTHLY = "dlnb:monthly"  # Dollars for one instance's disks.
ACCESS = "dlnb:access"  # The worker's index, its SSH user and public host key, and whether its address is private.
SHARED = "dlnb:shared"  # A second machine has a key, so no machine knows all the work that the instance was given.
# The launch's arguments that AWS's descriptions don't give as they were passed.
ARGUMENTS = {name: f"dlnb:{name}" for name in ("max_time", "disk", "image", "subnet", "instance_profile")}
RESTARTS = "dlnb:restarts"  # The instance's guard allows a restart after the deadline.


def listed(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def of(thing: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in thing.get("Tags", ())}


def number(text: str | None) -> float | None:
    """Parses a tag's number, or returns None. Tags may have been edited by hand."""
    with contextlib.suppress(ValueError):
        found = float(text or "")
        return found if math.isfinite(found) and 0 <= found < 1e10 else None
    return None


def _filter(cluster: str | None) -> dict[str, Any]:
    return {"Name": f"tag:{CLUSTER}", "Values": [cluster]} if cluster else {"Name": "tag-key", "Values": [CLUSTER]}


def describe(account: Account, chosen: dict[str, Any]) -> list[dict[str, Any]]:
    found = account.every("ec2", "DescribeInstances", "Reservations", Filters=[chosen], MaxResults=1000)
    return [instance for reservation in found for instance in reservation["Instances"]]


def instances(account: Account, cluster: str | None = None) -> list[dict[str, Any]]:
    """The instances of one cluster or of all. AWS also lists those that ended in about the last hour."""
    return describe(account, _filter(cluster))


def named(account: Account, name: str) -> list[dict[str, Any]]:
    """The instances that run or are stopped, of every cluster that has this name, whoever launched it."""
    found = describe(account, {"Name": f"tag:{NAME}", "Values": [name]})
    return [each for each in found if exists(each) and CLUSTER in of(each)]


def groups(account: Account, cluster: str | None = None) -> list[dict[str, Any]]:
    return account.every("ec2", "DescribeSecurityGroups", "SecurityGroups", Filters=[_filter(cluster)], MaxResults=1000)


def exists(instance: dict[str, Any]) -> bool:
    """Whether the instance is not terminated. A stopped instance exists, and its disk is billed."""
    return instance["State"]["Name"] not in ("shutting-down", "terminated")


def is_running(instance: dict[str, Any]) -> bool:
    return instance["State"]["Name"] in ("pending", "running")


def state(instance: dict[str, Any] | None) -> str:
    return "ended" if instance is None or not exists(instance) else "running" if is_running(instance) else "stopped"


def host(instance: dict[str, Any], private: bool) -> str:
    return str(instance.get("PrivateIpAddress" if private else "PublicIpAddress") or "")


def why_off(instance: dict[str, Any] | None) -> str:
    """Why the instance is not running, as words that follow its name."""
    reason = instance.get("StateReason", {}) if instance else {}
    if instance and exists(instance):
        by_itself = reason.get("Code") == "Client.InstanceInitiatedShutdown"
        return "stopped itself, at its idle limit or its max_time" if by_itself else "was stopped"
    return {
        "Server.SpotInstanceTermination": "was a spot instance, and AWS took it back",
        "Client.InstanceInitiatedShutdown": "ended itself, at its idle limit or its max_time",
        "Client.UserInitiatedShutdown": "was terminated",
    }.get(reason.get("Code", ""), f"has ended ({reason['Message']})" if reason.get("Message") else "has ended")
