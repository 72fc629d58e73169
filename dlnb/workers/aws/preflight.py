"""Checks a launch without creating anything: its image, cost, permission and quota."""

import re
from dataclasses import dataclass
from typing import Any

from dlnb.core.errors import AlreadyExists, BadValue, Error, Unusable
from dlnb.workers.aws import catalog, network, prices, regions, tags
from dlnb.workers.aws.account import Account, ignoring
from dlnb.workers.aws.catalog import Image, InstanceType
from dlnb.workers.state.cluster_record import InstanceSpec

# By the letters that a type begins with: the quota's name, and its codes on demand and for spot.
_QUOTAS = {
    "g|gr|vt": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    "p": ("P", "L-417A185B", "L-7212CCBC"),
    "[acdhimrtz]|im|is": ("standard", "L-1216C47A", "L-34B43A08"),
}


@dataclass(frozen=True)
class LaunchPlan:
    order: InstanceSpec
    kind: InstanceType
    image: Image
    disk: int
    subnets: list[dict[str, Any]]

    def parameters(self, subnet: str, group: str | None, marks: dict[str, str]) -> dict[str, Any]:
        """The parameters of RunInstances, apart from the client token and the user data."""
        order, sizes = self.order, self.image.disks | {self.image.root: self.disk}
        disk = {"Encrypted": True, "DeleteOnTermination": True, "VolumeType": "gp3"}
        volumes = [{"DeviceName": name, "Ebs": disk | {"VolumeSize": size}} for name, size in sizes.items()]
        card = {"DeviceIndex": 0, "SubnetId": subnet, "AssociatePublicIpAddress": not order.private}
        found: dict[str, Any] = {
            "ImageId": self.image.id,
            "InstanceType": order.type,
            "MinCount": order.count,
            "MaxCount": order.count,
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required", "HttpEndpoint": "enabled"},
            "BlockDeviceMappings": volumes,
            "NetworkInterfaces": [card | {"DeleteOnTermination": True} | ({"Groups": [group]} if group else {})],
            "TagSpecifications": [{"ResourceType": it, "Tags": tags.listed(marks)} for it in ("instance", "volume")],
        }
        if order.spot:
            once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            found["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": once}
        if role := order.instance_profile:
            found["IamInstanceProfile"] = {"Arn" if role.startswith("arn:") else "Name": role}
        return found


def need_region(account: Account) -> None:
    if not account.region:
        account.credentials()  # Missing credentials are the more important error.
        raise BadValue("No AWS region is set. Give a `region` such as us-east-1, or run `aws configure`.")


def check_name(account: Account, name: str) -> None:
    """Raises if a cluster without a local record has this name, as after a launch from another machine."""
    if found := tags.named(account, name):
        regions.remember(account)
        state, cluster = "up" if any(map(tags.is_running, found)) else "stopped", tags.of(found[0])[tags.CLUSTER]
        raise AlreadyExists(
            f"A cluster named {name} is {state} in {account.region}, and billing, but its keys are not on this machine."
            f" `%ec2 attach {name}` opens it here. Or give another `name`. To end it and lose what it holds,"
            f" terminate {cluster} with `fetch=False`."
        )


def plan_launch(account: Account, order: InstanceSpec) -> LaunchPlan:
    kind = catalog.kind_named(account, order.type)
    if order.spot and not kind.spot:
        raise BadValue(f"{kind.name} can't be had as spot. Leave out `spot`.")
    image = catalog.image_for(account, kind, order.image)
    return LaunchPlan(order, kind, image, catalog.disk_for(image, order.disk), network.subnets(account, order))


def quote(account: Account, plan: LaunchPlan, seconds: float) -> prices.Quote:
    size = sum((plan.image.disks | {plan.image.root: plan.disk}).values())
    return prices.quote(account, plan.order, size, seconds)


def check_permission(account: Account, plan: LaunchPlan) -> None:
    trial = plan.parameters(plan.subnets[0]["SubnetId"], None, {tags.CLUSTER: "trial"})
    with ignoring("DryRunOperation"):
        account.call("ec2", "RunInstances", DryRun=True, **trial)


def check_quota(account: Account, plan: LaunchPlan) -> str:
    """Raises if the vCPU quota is too low. Otherwise describes what is left, or returns "" if that is unknown."""
    order = plan.order
    family = next((each for each in _QUOTAS if re.match(rf"({each})\d", order.type)), None)
    if family is None:
        return ""
    title, code = _QUOTAS[family][0], _QUOTAS[family][1 + order.spot]
    try:
        quota = account.call("service-quotas", "GetServiceQuota", ServiceCode="ec2", QuotaCode=code)["Quota"]
        others = tags.describe(account, {"Name": "instance-state-name", "Values": ["pending", "running"]})
    except Error:  # The launch itself will fail if the quota is too low.
        return ""
    limit = int(quota["Value"])
    used = sum(
        each.get("CpuOptions", {}).get("CoreCount", 0) * each.get("CpuOptions", {}).get("ThreadsPerCore", 1)
        for each in others
        if re.match(rf"({family})\d", each["InstanceType"]) and (each.get("InstanceLifecycle") == "spot") == order.spot
    )
    needed, what = order.count * plan.kind.cpus, f"{'spot' if order.spot else 'on-demand'} {title} instances"
    if used + needed > limit:
        ask = f"--region {account.region} --service-code ec2 --quota-code {code} --desired-value {used + needed}"
        raise Unusable(
            f"This needs {needed} vCPUs. Your quota for {what} in {account.region} is {limit}, with {used} in use."
            f" Ask for more, which can take a day: aws service-quotas request-service-quota-increase {ask}"
        )
    return f"{needed} of {limit - used} free vCPUs for {what}"
