"""How our things are marked in AWS. They are tagged by the call that makes them, so none is ever without."""

from typing import Any

from dlnb.workers.aws.account import Account

CLUSTER, NAME, DEADLINE, HOURLY = "dlnb:cluster", "dlnb:name", "dlnb:deadline", "dlnb:hourly"


def listed(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def of(thing: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in thing.get("Tags", ())}


def _filter(cluster: str | None) -> list[dict[str, Any]]:
    return [{"Name": f"tag:{CLUSTER}", "Values": [cluster]} if cluster else {"Name": "tag-key", "Values": [CLUSTER]}]


def instances(account: Account, cluster: str | None = None) -> list[dict[str, Any]]:
    """Of one cluster or of all, with those that ended in the last hour or so."""
    found = account.every("ec2", "DescribeInstances", "Reservations", Filters=_filter(cluster), MaxResults=1000)
    return [instance for reservation in found for instance in reservation["Instances"]]


def groups(account: Account, cluster: str | None = None) -> list[dict[str, Any]]:
    return account.every("ec2", "DescribeSecurityGroups", "SecurityGroups", Filters=_filter(cluster), MaxResults=1000)


def lives(instance: dict[str, Any]) -> bool:
    """A stopped one does: its disk is billed."""
    return instance["State"]["Name"] not in ("shutting-down", "terminated")


def runs(instance: dict[str, Any]) -> bool:
    return instance["State"]["Name"] in ("pending", "running")


def fate(instance: dict[str, Any] | None) -> str:
    """Why it doesn't run."""
    reason = instance.get("StateReason", {}) if instance else {}
    if instance and lives(instance):
        return "was stopped from outside dlnb"
    return {
        "Server.SpotInstanceTermination": "was a spot instance, and AWS took it back",
        "Client.InstanceInitiatedShutdown": "ended itself, at its idle limit or its max_time",
        "Client.UserInitiatedShutdown": "was terminated",
    }.get(reason.get("Code", ""), f"has ended ({reason['Message']})" if reason.get("Message") else "has ended")
