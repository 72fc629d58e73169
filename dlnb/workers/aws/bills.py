"""What is billing now. Unlike a listing, this changes nothing, so it can be asked while others work."""

import contextlib
import time
from dataclasses import dataclass

from dlnb.core.errors import Error
from dlnb.workers import records
from dlnb.workers.aws import inventory, regions, tags
from dlnb.workers.records import Record


@dataclass(frozen=True)
class Bill:
    id: str
    name: str
    type: str
    region: str
    profile: str | None
    workers: int
    hourly: float | None
    deadline: float
    doubt: str  # Why AWS has not confirmed it.


def current() -> list[Bill]:
    """Where AWS can't be asked, a record is believed until its deadline."""
    known = {record.id: record for record in records.every() if record.cloud}
    places = [(record.cloud.profile, record.cloud.region) for record in known.values() if record.cloud]
    with contextlib.suppress(Error):
        places += regions.used()
    answers = inventory.look(places)
    seen = [each for each in answers.values() if isinstance(each, inventory.Seen)]
    found = []
    for record in ({record.id: record for each in seen for record in inventory.from_tags(each)} | known).values():
        assert record.cloud
        if (own := inventory.instances_of(record, seen)) is not None:
            found.append(_bill(record, sum(map(tags.runs, own)), ""))
        elif time.time() < record.cloud.deadline:
            answer = answers[record.cloud.profile, record.cloud.region]
            doubt = str(answer) if isinstance(answer, Error) else f"It is in the account {record.cloud.account}."
            found.append(_bill(record, record.cloud.order.count, doubt.replace("`", "")))
    return [bill for bill in found if bill.workers]


def _bill(record: Record, workers: int, doubt: str) -> Bill:
    cloud = record.cloud
    assert cloud
    hourly = cloud.hourly and cloud.hourly * workers / max(1, cloud.order.count)
    kind = cloud.order.type + " spot" * cloud.order.spot
    return Bill(record.id, record.name, kind, cloud.region, cloud.profile, workers, hourly, cloud.deadline, doubt)
