"""Chooses subnets, and manages the security group that admits SSH only from the user's address."""

import ipaddress
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from botocore.httpsession import get_cert_path

from dlnb.core.errors import BadValue, Lost, Missing, Unusable
from dlnb.workers.aws import tags
from dlnb.workers.aws.account import Account, ignoring
from dlnb.workers.state.cluster_record import ClusterRecord, InstanceSpec


def subnets(account: Account, order: InstanceSpec) -> list[dict[str, Any]]:
    """The subnets to try, one in each zone that offers the instance type."""
    by, value = ("subnet-id", order.subnet) if order.subnet else ("default-for-az", "true")
    found = account.every("ec2", "DescribeSubnets", "Subnets", Filters=[{"Name": by, "Values": [value]}])
    if not found and order.subnet:
        raise Missing(f"{account.region} has no subnet {order.subnet}. Check `region`.")
    if not found:
        fix = f"Run `aws ec2 create-default-vpc --region {account.region}`, or give a `subnet`."
        raise Unusable(f"{account.region} has no default VPC with subnets. {fix}")
    of_type = {"Name": "instance-type", "Values": [order.type]}
    asked: dict[str, Any] = {"LocationType": "availability-zone", "Filters": [of_type]}
    offers = account.every("ec2", "DescribeInstanceTypeOfferings", "InstanceTypeOfferings", **asked)
    zones = sorted({offer["Location"] for offer in offers})
    if usable := [each for zone in zones for each in found if each["AvailabilityZone"] == zone]:
        return usable
    raise BadValue(f"{order.type} is offered in {', '.join(zones) or 'no zone here'}. Give a `subnet` in such a zone.")


def own_address(toward: str | None = None) -> str:
    """This machine's public address, or with `toward` its address on the route to that private host."""
    try:
        if toward:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((toward, 22))  # Sends nothing.
                return f"{probe.getsockname()[0]}/32"
        # Bypass any web proxy, as SSH does.
        (trust := ssl.create_default_context()).load_verify_locations(get_cert_path(True))  # macOS's Python has none.
        ask = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        ).open
        with ask(os.environ.get("DLNB_ADDRESS_URL", "https://checkip.amazonaws.com"), timeout=10) as reply:
            return f"{ipaddress.IPv4Address(reply.read(100).decode().strip())}/32"
    except (OSError, ValueError, HTTPException) as error:
        raise Lost(f"This machine's address could not be found out ({error}). Give it as `allow_from`.") from None


def group_for(account: Account, record: ClusterRecord, vpc: str) -> dict[str, Any]:
    if found := tags.groups(account, record.id):
        return found[0]
    marks = tags.listed({tags.CLUSTER: record.id, tags.NAME: record.name})
    made = account.call(
        "ec2",
        "CreateSecurityGroup",
        GroupName=f"dlnb-{record.id}",
        Description=f"dlnb workers: {record.name}",
        VpcId=vpc,
        TagSpecifications=[{"ResourceType": "security-group", "Tags": marks}],
    )
    return {"GroupId": made["GroupId"], "IpPermissions": []}


def retry_for_new_group(call: Callable[[], Any]) -> Any:
    """Repeats a call that names a security group while AWS doesn't know that group yet."""
    for pause in (0.5, 1, 2, 4, 8):
        with ignoring("InvalidGroup.NotFound"):
            return call()
        time.sleep(pause)
    return call()


def admit(account: Account, group: dict[str, Any], address: str, each_other: bool) -> bool:
    """Allows SSH from `address`, and revokes earlier addresses. Returns whether `address` is new."""

    def ssh(ranges: list[str]) -> dict[str, Any]:
        return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": each} for each in ranges]}

    rules, name = group["IpPermissions"], group["GroupId"]
    before = [each["CidrIp"] for rule in rules if rule.get("FromPort") == 22 for each in rule.get("IpRanges", ())]
    wanted = [] if address in before else [ssh([address])]
    if each_other and not any(rule.get("UserIdGroupPairs") for rule in rules):  # gloo and NCCL use any port.
        wanted.append({"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": name}]})
    if wanted:
        with ignoring("InvalidPermission.Duplicate"):
            request = {"GroupId": name, "IpPermissions": wanted}
            retry_for_new_group(lambda: account.call("ec2", "AuthorizeSecurityGroupIngress", **request))
    if stale := [each for each in before if each != address]:
        account.call("ec2", "RevokeSecurityGroupIngress", GroupId=name, IpPermissions=[ssh(stale)])
    return address not in before
