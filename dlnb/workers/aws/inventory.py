"""Finds clusters on EC2 by their tags, with two listings for each region, however many instances there are."""

import contextlib
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.workers.aws import regions, tags
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.aws.provider import Ec2
from dlnb.workers.events import Emit, Stage, ignore
from dlnb.workers.records import Cloud, Order, Place, Record

Where = tuple[str | None, str]  # A profile and a region.


class Seen(NamedTuple):
    account: Account
    instances: list[dict[str, Any]]
    groups: list[dict[str, Any]]


def survey(known: list[Record], profile: str | None, region: str | None, emit: Emit) -> list[tuple[Record, str]]:
    """Each cluster with its state. One in a region that can't be asked is "unknown", and never left out."""
    needed = [(record.cloud.profile, record.cloud.region) for record in known if record.cloud]
    try:
        needed += regions.used()
    except Error as error:
        emit(Noted(f"{error} Until then, use `%ec2 list --region all`.", warning=True))
    asked = _asked(profile, region)
    emit(Stage("Asking AWS"))
    answers = look(needed + asked)
    for where, answer in answers.items():
        # Without being asked for, the default region is only a guess, and so are regions that are not enabled.
        guessed = where not in needed and (not (profile or region) or (region == "all" and _is_closed(answer, answers)))
        if isinstance(answer, Error) and not guessed:
            emit(Noted(f"{where[1]} could not be asked, so something may be billing there. {answer}", warning=True))
    seen = [each for each in answers.values() if isinstance(each, Seen)]
    strangers = {record.id: record for each in seen for record in from_tags(each)}
    found = [(record, _state(record, seen, emit)) for record in known]
    found += [
        (record, _state(record, seen, emit)) for name, record in strangers.items() if name not in {r.id for r in known}
    ]
    return [(record, state) for record, state in found if state]


def _is_closed(answer: Seen | Error, answers: dict[Where, Seen | Error]) -> bool:
    refused = isinstance(answer, Error) and code_of(answer) in ("AuthFailure", "InvalidClientTokenId", "OptInRequired")
    return refused and any(isinstance(each, Seen) for each in answers.values())


def _asked(profile: str | None, region: str | None) -> list[Where]:
    try:
        account = Account(profile, None if region == "all" else region)
    except Error:
        if profile or region:
            raise
        return []
    return [(account.profile, each) for each in (account.regions() if region == "all" else [account.region]) if each]


def look(places: list[Where]) -> dict[Where, Seen | Error]:
    places = list(dict.fromkeys(places))
    with ThreadPoolExecutor(8, "dlnb-region") as pool:
        return dict(zip(places, pool.map(_look, places), strict=True))


def _look(where: Where) -> Seen | Error:
    try:
        account = Account(*where)
        return Seen(account, tags.instances(account) if account.number else [], tags.groups(account))
    except Error as error:
        return error


def instances_of(record: Record, seen: list[Seen]) -> list[dict[str, Any]] | None:
    """None if its account and region were not seen."""
    cloud = record.cloud
    assert cloud
    there = next((s for s in seen if (s.account.number, s.account.region) == (cloud.account, cloud.region)), None)
    return None if there is None else [each for each in there.instances if tags.of(each)[tags.CLUSTER] == record.id]


def _state(record: Record, seen: list[Seen], emit: Emit) -> str:
    """Empty if nothing of it is left."""
    cloud, own = record.cloud, instances_of(record, seen)
    assert cloud
    if own is None:
        return "unknown"
    running = sum(map(tags.runs, own))
    if not record.is_kept:
        return "up, from elsewhere" if running else "stopped" if any(map(tags.lives, own)) else "only a group is left"
    if not record.ready:
        return "half launched"
    if any(map(tags.lives, own)):
        return "up" if running == cloud.order.count else "degraded"
    if all(each["State"]["Name"] == "terminated" for each in own):
        with contextlib.suppress(Error):
            Ec2(record).terminate([], ignore)
            record.remove()
            emit(Noted(f"{record.name} {tags.fate(own[0] if own else None)}. Its group and keys are removed."))
            return ""
    return "ended"


def from_tags(seen: Seen) -> list[Record]:
    """For clusters that have no record here. Tags can be edited, so none is trusted to be well formed."""
    members: dict[str, list[dict[str, Any]]] = {}
    for thing in [*filter(tags.lives, seen.instances), *seen.groups]:
        if re.fullmatch(r"[\w-]+", cluster := tags.of(thing)[tags.CLUSTER]):
            members.setdefault(cluster, []).append(thing)
    found = []
    for cluster, things in members.items():
        marks, instances = tags.of(things[0]), [each for each in things if "InstanceId" in each]
        order = Order(things[0].get("InstanceType", ""), len(instances), things[0].get("InstanceLifecycle") == "spot")
        deadline, hourly = _number(marks.get(tags.DEADLINE)), _number(marks.get(tags.HOURLY))
        cloud = Cloud(
            seen.account.profile, seen.account.region, seen.account.number, order, 0, 0, deadline or 0, None, hourly
        )
        places = [Place(each.get("PublicIpAddress", ""), each["InstanceId"]) for each in instances]
        created = instances[0]["LaunchTime"].timestamp() if instances else time.time()
        found.append(Record(marks.get(tags.NAME, cluster), "ec2", places, cloud, cluster, created))
    return found


def _number(text: str | None) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        number = float(text or "")
        return number if math.isfinite(number) and 0 <= number < 1e10 else None
    return None
