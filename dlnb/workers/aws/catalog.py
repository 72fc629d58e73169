"""Looks up instance types, and the images to launch them from."""

import contextlib
from dataclasses import dataclass
from typing import Any

from dlnb.core.errors import BadValue, Missing, suggest
from dlnb.workers.aws.account import Account, ignoring

_UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{debian}/hvm/ebs-gp3/ami-id"
_DRIVERS = "/aws/service/deeplearning/ami/{architecture}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
_OLD_GPUS = dict.fromkeys(("V100", "K80", "M60"), "NVIDIA's proprietary driver")


@dataclass(frozen=True)
class InstanceType:
    name: str
    cpus: int
    memory: int  # In MiB, as is `gpu_memory`.
    gpus: int
    gpu: str
    gpu_memory: int
    nvidia: bool
    architecture: str
    spot: bool
    shared: bool  # The type has only a fraction of a GPU.


@dataclass(frozen=True)
class Image:
    id: str
    root: str  # The root device's name.
    disks: dict[str, int]  # GB, by device.


def _kind(about: dict[str, Any]) -> InstanceType:
    gpu = (about.get("GpuInfo", {}).get("Gpus") or [{}])[0]
    supported = about["ProcessorInfo"]["SupportedArchitectures"]
    return InstanceType(
        about["InstanceType"],
        about["VCpuInfo"]["DefaultVCpus"],
        about["MemoryInfo"]["SizeInMiB"],
        max(1, gpu.get("Count", 1)) if gpu else 0,
        gpu.get("Name", ""),
        gpu.get("MemoryInfo", {}).get("SizeInMiB", 0),
        gpu.get("Manufacturer") == "NVIDIA",
        next((each for each in ("x86_64", "arm64") if each in supported), ""),
        "spot" in about.get("SupportedUsageClasses", ["spot"]),
        gpu.get("Count") == 0,
    )


def kinds(account: Account) -> list[InstanceType]:
    found = map(_kind, account.every("ec2", "DescribeInstanceTypes", "InstanceTypes", MaxResults=100))
    return [kind for kind in found if kind.architecture]


def kind_named(account: Account, name: str) -> InstanceType:
    with ignoring("InvalidInstanceType"), contextlib.suppress(IndexError):
        return _kind(account.call("ec2", "DescribeInstanceTypes", InstanceTypes=[name])["InstanceTypes"][0])
    hint = suggest(name, (kind.name for kind in kinds(account)))
    raise BadValue(f"{account.region} has no instance type {name}.{hint} %ec2 lists those that it has.")


def image_for(account: Account, kind: InstanceType, chosen: str | None) -> Image:
    """The `chosen` image, or by default Ubuntu, with NVIDIA's driver if the type has a GPU."""
    name, found = chosen or _newest(account, kind), []
    with ignoring("InvalidAMIID"):
        found = account.call("ec2", "DescribeImages", ImageIds=[name])["Images"]
    if not found:
        raise Missing(f"{account.region} has no image {name}. An image's id differs from region to region.")
    about = found[0]
    if about["Architecture"] != kind.architecture:
        raise BadValue(f"{name} is for {about['Architecture']}, and {kind.name} is {kind.architecture}. Change one.")
    disks = {each["DeviceName"]: each["Ebs"]["VolumeSize"] for each in about["BlockDeviceMappings"] if "Ebs" in each}
    if about.get("Platform", "").lower() == "windows" or about["RootDeviceName"] not in disks:
        raise BadValue(f"{name} won't do. `image` must be Linux with cloud-init and systemd, on an EBS disk.")
    return Image(name, about["RootDeviceName"], disks)


def _newest(account: Account, kind: InstanceType) -> str:
    if driver := ("NVIDIA's GRID driver" if kind.shared else _OLD_GPUS.get(kind.gpu)):
        fix = "Give an `image` that has it, or choose a type such as g4dn.xlarge."
        raise BadValue(f"The GPU of {kind.name} needs {driver}, which the default image lacks. {fix}")
    debian = kind.architecture.replace("x86_64", "amd64")
    path = (_DRIVERS if kind.nvidia else _UBUNTU).format(architecture=kind.architecture, debian=debian)
    with ignoring("ParameterNotFound"):
        return str(account.call("ssm", "GetParameter", Name=path)["Parameter"]["Value"])
    raise Missing(f"AWS names no default image for {kind.name} in {account.region}. Give an Ubuntu `image`.")


def disk_for(image: Image, asked: int | None) -> int:
    least = image.disks[image.root]
    if asked is not None and asked < least:
        raise BadValue(f"`disk` is {asked} GB, and the image alone takes {least}. Give at least that.")
    return asked or max(100, least + 50)
