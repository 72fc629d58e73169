"""Updates the local instance list from AWS's descriptions of a cluster's instances."""

import contextlib
import re
import time
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from dlnb.workers.aws import tags
from dlnb.workers.aws.account import Account
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.state.instance_list import Instance

FETCH_TIME = 600  # Seconds for which a stopped instance runs when it is started again.


def observe(record: ClusterRecord, found: list[dict[str, Any]]) -> defaultdict[str, Instance]:
    """Stores the states in `found`, AWS's descriptions of the cluster's instances, and returns the new list."""
    described = {each["InstanceId"]: each for each in found}
    with instance_list.changing(record) as known:
        for name in dict.fromkeys([*(place.instance for place in record.places), *described]):
            if name not in known and record.exists_here and not record.ready:
                known[name].empty = True  # No work can be sent to a cluster before it is ready.
            _update(known[name], described.get(name), record)
    _follow_addresses(record, described)
    return known


def _update(instance: Instance, described: dict[str, Any] | None, record: ClusterRecord) -> None:
    state = tags.state(described)
    if described:
        marks = tags.of(described)
        instance.can_stop, instance.monthly = tags.RESTARTS in marks, tags.number(marks.get(tags.MONTHLY))
        instance.is_shared = tags.SHARED in marks
        if instance.is_shared and not instance.fetch_until:
            instance.empty = False
    if state != "running":
        instance.ran, instance.why = instance.seconds(record, _end_of(described)), tags.why_off(described)
    elif instance.state == "stopped":  # It was started from outside dlnb, or by a kernel that has not noted it yet.
        note_start(instance)
    instance.state = state


def note_start(instance: Instance) -> None:
    instance.state, instance.why, instance.since = "running", "", time.time()
    instance.fetch_until = round(time.time() + FETCH_TIME)


def _end_of(described: dict[str, Any] | None) -> float | None:
    """When the instance stopped or ended. AWS gives the time only for some causes, and inside a sentence."""
    if found := re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", (described or {}).get("StateTransitionReason", "")):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(found[0]).replace(tzinfo=UTC).timestamp()
    return None


def _follow_addresses(record: ClusterRecord, described: dict[str, dict[str, Any]]) -> None:
    """Stores changed addresses. An instance gets a new public address each time it starts."""
    private = record.ec2.order.private
    hosts = {name: tags.host(each, private) for name, each in described.items() if tags.is_running(each)}
    if record.exists_here and any(hosts.get(place.instance) not in (None, "", place.host) for place in record.places):
        record.refresh()
        for place in record.places:
            place.host = hosts.get(place.instance) or place.host
        record.save()


def set_shutdown(account: Account, instance: str, behavior: str) -> None:
    """Chooses whether the guard's shutdown stops the instance or terminates it."""
    attribute = "instanceInitiatedShutdownBehavior"
    account.call("ec2", "ModifyInstanceAttribute", InstanceId=instance, Attribute=attribute, Value=behavior)
