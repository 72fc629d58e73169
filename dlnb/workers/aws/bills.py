"""Lists what is billing now, for the status bar. Unlike `%ec2 list`, it changes nothing."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from dlnb.core.errors import Error
from dlnb.workers.aws import inventory, regions, tags
from dlnb.workers.state import cluster_record, instance_list
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.state.instance_list import Instance


@dataclass(frozen=True)
class Bill:
    id: str
    name: str
    type: str
    region: str
    profile: str | None
    workers: int  # The number of running workers.
    hourly: float | None  # Dollars an hour for the running workers.
    stopped: int
    monthly: float | None  # Dollars a month for the stopped workers' disks.
    deadline: float
    has_keys: bool  # Without the SSH keys, this machine can't fetch the results.
    doubt: str  # Why AWS has not confirmed these figures, or "".


def current() -> list[Bill]:
    """The clusters that are billing. Where AWS can't be asked, the figures come from the local records."""
    known = {record.id: record for record in cluster_record.every() if record.cloud}
    places = [(record.ec2.profile, record.ec2.region) for record in known.values()]
    with contextlib.suppress(Error):
        places += regions.used()
    answers = inventory.look(places)
    seen = [each for each in answers.values() if isinstance(each, inventory.RegionListing)]
    found = []
    for record in ({record.id: record for each in seen for record in inventory.from_tags(each)} | known).values():
        if (own := inventory.instances_of(record, seen)) is not None:
            found.append(_bill(record, _from_aws(record, own), ""))
        else:
            answer = answers[record.ec2.profile, record.ec2.region]
            doubt = str(answer) if isinstance(answer, Error) else f"It is in the account {record.ec2.account}."
            bill = _bill(record, _from_records(record), doubt.replace("`", ""))
            if bill.workers and bill.deadline <= time.time():
                bill = replace(bill, deadline=0, doubt=f"Its max_time is over, so it has probably ended. {bill.doubt}")
            found.append(bill)
    return [bill for bill in found if bill.workers or bill.stopped]


def _remembered(record: ClusterRecord) -> defaultdict[str, Instance]:
    with contextlib.suppress(Error):  # One damaged file must not hide what is billing.
        return instance_list.read(record)
    return defaultdict(Instance)


def _from_aws(record: ClusterRecord, own: list[dict[str, Any]]) -> list[Instance]:
    known = _remembered(record)
    return [
        replace(known[each["InstanceId"]], state=tags.state(each), monthly=tags.number(tags.of(each).get(tags.MONTHLY)))
        for each in own
    ]


def _from_records(record: ClusterRecord) -> list[Instance]:
    """An instance that was set to stop is taken to do so at its deadline. Any other stays, since it may have frozen."""
    known = _remembered(record)
    every = [known[place.instance] for place in record.places] or [Instance() for _ in range(record.ec2.order.count)]
    for each in every:
        is_due = time.time() >= (each.fetch_until or record.ec2.deadline)
        if each.state == "running" and is_due and each.on_shutdown != "terminate":
            each.state = "stopped"
    return every


def _bill(record: ClusterRecord, own: list[Instance], doubt: str) -> Bill:
    cloud = record.ec2
    running, stopped = ([each for each in own if each.state == state] for state in ("running", "stopped"))
    return Bill(
        id=record.id,
        name=record.name,
        type=cloud.order.type + " spot" * cloud.order.spot,
        region=cloud.region,
        profile=cloud.profile,
        workers=len(running),
        hourly=cloud.hourly_for(len(running)),
        stopped=len(stopped),
        monthly=instance_list.monthly(stopped),
        deadline=max((each.fetch_until or cloud.deadline for each in running), default=0),
        has_keys=record.exists_here,
        doubt=doubt,
    )
