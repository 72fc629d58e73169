"""Finds clusters on EC2 by their tags, with two listings for each region, however many instances there are."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.workers.aws import instance_states, regions, tags
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.aws.provider import Ec2
from dlnb.workers.protocol.events import Emit, Stage, ignore
from dlnb.workers.state import instance_list, job_archive
from dlnb.workers.state.cluster_record import ClusterRecord, Ec2Record, InstanceSpec, WorkerRecord
from dlnb.workers.state.instance_list import Instance

_OVERDUE = 900.0  # Seconds after its deadline by which an instance has shut down, with time to upload results.
Where = tuple[str | None, str]  # A profile and a region.


class RegionListing(NamedTuple):
    account: Account
    account_number: str
    instances: list[dict[str, Any]]
    groups: list[dict[str, Any]]


class FoundCluster(NamedTuple):
    record: ClusterRecord
    remark: str  # "unknown", "from elsewhere", "only a group is left", or empty where its instances say it all.
    instances: dict[str, Instance]


def find_all(
    known: list[ClusterRecord], profile: str | None, region: str | None, emit: Emit
) -> tuple[list[FoundCluster], str]:
    """Finds all EC2 clusters. One in a region that can't be asked is marked "unknown", and never left out.

    The sentence that is returned with them says so if AWS could not be asked at all.

    For clusters whose keys are on this machine, it also terminates stopped instances that are known to hold no results,
    and removes the security group and keys of those that have ended.
    """
    needed = [(record.ec2.profile, record.ec2.region) for record in known]
    try:
        needed += regions.used()
    except Error as error:
        emit(Noted(f"{error} Until then, use `%ec2 list --region all`.", warning=True))
    asked = _asked(profile, region)
    emit(Stage("Asking AWS"))
    answers = look(needed + asked)
    for where, answer in answers.items():
        # Stay quiet about the default region unless the user asked, and about regions that are not enabled.
        was_asked = (profile or region) and not (region == "all" and _is_disabled_region(answer, answers))
        if isinstance(answer, Error) and (where in needed or was_asked):
            emit(Noted(f"{where[1]} could not be asked, so something may be billing there. {answer}", warning=True))
    seen = [each for each in answers.values() if isinstance(each, RegionListing)]
    tagged = {record.id: record for each in seen for record in from_tags(each)}
    others = [record for name, record in tagged.items() if name not in {each.id for each in known}]
    why = next((str(each).partition(". ")[0].rstrip(".") for each in answers.values()), "No region is set")
    doubt = "" if seen else f"AWS could not be asked, so a cluster from another machine may be up. {why}."
    return [found for record in known + others if (found := _cluster_in(record, seen, emit))], doubt


def _is_disabled_region(answer: RegionListing | Error, answers: dict[Where, RegionListing | Error]) -> bool:
    refused = isinstance(answer, Error) and code_of(answer) in ("AuthFailure", "InvalidClientTokenId", "OptInRequired")
    return refused and any(isinstance(each, RegionListing) for each in answers.values())


def _asked(profile: str | None, region: str | None) -> list[Where]:
    try:
        account = Account(profile, None if region == "all" else region)
    except Error:
        if profile or region:
            raise
        return []
    return [(account.profile, each) for each in (account.regions() if region == "all" else [account.region]) if each]


def look(places: list[Where]) -> dict[Where, RegionListing | Error]:
    places = list(dict.fromkeys(places))
    with ThreadPoolExecutor(8, "dlnb-region") as pool:
        return dict(zip(places, pool.map(_look, places), strict=True))


def _look(where: Where) -> RegionListing | Error:
    try:
        account = Account(*where)
        return RegionListing(account, account.number, tags.instances(account), tags.groups(account))
    except Error as error:
        return error


def _region_of(record: ClusterRecord, seen: list[RegionListing]) -> RegionListing | None:
    where = record.ec2.account, record.ec2.region
    return next((each for each in seen if (each.account_number, each.account.region) == where), None)


def instances_of(record: ClusterRecord, seen: list[RegionListing]) -> list[dict[str, Any]] | None:
    """The cluster's instances, or None if its account and region were not listed."""
    there = _region_of(record, seen)
    return None if there is None else [each for each in there.instances if tags.of(each)[tags.CLUSTER] == record.id]


def _cluster_in(record: ClusterRecord, seen: list[RegionListing], emit: Emit) -> FoundCluster | None:
    """Updates one cluster from the listings, and cleans up after it. Returns None if nothing is left of it."""
    there, own = _region_of(record, seen), instances_of(record, seen)
    if there is None or own is None:
        return FoundCluster(record, "unknown", instance_list.read(record))
    if not record.exists_here:
        with contextlib.suppress(Error, OSError):  # A list that can't be kept must not hide the cluster.
            regions.remember(there.account)
        for each in _overdue(record, own):  # Its deadline may have moved without its tag, so it is left running.
            fix = f"`%ec2 attach {record.name}` opens it here."
            emit(Noted(f"{_frozen(record, each)} It is billing. {fix}", warning=True))
        remark = "from elsewhere" if any(map(tags.exists, own)) else "only a group is left"
        return FoundCluster(record, remark, instance_states.observe(record, own))
    provider, emptied = Ec2(record), False
    _stop_overdue(record, there.account, own, emit)
    try:
        emptied = provider.terminate_empty(there.account, own, emit)
    except Error as error:
        emit(Noted(f"A stopped worker of {record.name} holds no results, but could not be terminated. {error}", True))
    over = not any(map(tags.exists, own)) if emptied else all(each["State"]["Name"] == "terminated" for each in own)
    if record.ready and over:
        with contextlib.suppress(Error):
            provider.terminate([], ignore)
            job_archive.close(record)
            emit(Noted(f"{record.name} {tags.why_off(own[0] if own else None)}. Its group and keys are removed."))
            return None
    return FoundCluster(record, "", instance_states.observe(record, own))


def _overdue(record: ClusterRecord, own: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The guard enforces `max_time`, but not on an instance that has frozen."""
    known = instance_list.read(record)
    for each in filter(tags.is_running, own):
        deadline = max(record.ec2.deadline, tags.number(tags.of(each).get(tags.DEADLINE)) or 0)
        # One that was started after its deadline is there for a fetch, which may take long.
        is_fetching = each["LaunchTime"].timestamp() > deadline or known[each["InstanceId"]].fetch_until
        if not is_fetching and time.time() >= deadline + _OVERDUE:
            yield each


def _frozen(record: ClusterRecord, instance: dict[str, Any]) -> str:
    return f"{instance['InstanceId']} of {record.name} is still running after its max_time, so it has probably frozen."


def _stop_overdue(record: ClusterRecord, account: Account, own: list[dict[str, Any]], emit: Emit) -> None:
    """Stopping keeps the disk."""
    for each in _overdue(record, own):
        name, words = each["InstanceId"], _frozen(record, each)
        try:
            if record.ec2.order.spot:
                account.call("ec2", "TerminateInstances", InstanceIds=[name])
            else:
                account.call("ec2", "StopInstances", InstanceIds=[name], Force=True)
        except Error as error:
            emit(Noted(f"{words} It is billing, and could not be shut down. {error}", warning=True))
        else:
            emit(Noted(f"{words} It is {'terminated' if record.ec2.order.spot else 'stopped'} now.", warning=True))
            each["State"] = {"Name": "shutting-down" if record.ec2.order.spot else "stopping"}


def from_tags(seen: RegionListing) -> list[ClusterRecord]:
    """Rebuilds records from tags, for clusters without a local record. Tags may have been edited by hand."""
    members: dict[str, list[dict[str, Any]]] = {}
    for thing in [*filter(tags.exists, seen.instances), *seen.groups]:
        if re.fullmatch(r"[\w-]+", cluster := tags.of(thing)[tags.CLUSTER]):
            members.setdefault(cluster, []).append(thing)
    found = []
    for cluster, things in members.items():
        marks, living = tags.of(things[0]), [each for each in things if "InstanceId" in each]
        count = _launched([each for each in seen.instances if tags.of(each)[tags.CLUSTER] == cluster]) if living else 0
        order = InstanceSpec(things[0].get("InstanceType", ""), count, things[0].get("InstanceLifecycle") == "spot")
        deadline, hourly = tags.number(marks.get(tags.DEADLINE)), tags.number(marks.get(tags.HOURLY))
        where = seen.account.profile, seen.account.region, seen.account_number
        cloud = Ec2Record(*where, order, idle=0, max_time=0, deadline=deadline or 0, hourly=hourly)
        places = [WorkerRecord(each.get("PublicIpAddress", ""), each["InstanceId"]) for each in living]
        created = min((each["LaunchTime"].timestamp() for each in living), default=time.time())
        found.append(ClusterRecord(marks.get(tags.NAME, cluster), "ec2", places, cloud, cluster, created))
    return found


def _launched(listed: list[dict[str, Any]]) -> int:
    """How many instances the price in the tags is for. AWS soon stops listing those that have ended."""
    tagged = tags.number(tags.of(listed[0]).get(tags.COUNT)) or 0  # dlnb 0.1 wrote no such tag.
    return max(int(tagged), len(listed), *(each.get("AmiLaunchIndex", 0) + 1 for each in listed))
