"""What is done for an EC2 cluster once it is launched: find out why it is silent, extend it, terminate it."""

import contextlib
import threading
import time
from collections.abc import Sequence

from dlnb.core.errors import Denied, Error, TimedOut
from dlnb.core.events import Noted
from dlnb.core.units import format_moment
from dlnb.workers.aws import network, request, tags
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.events import Emit, Stage, ignore
from dlnb.workers.provider import Provider
from dlnb.workers.records import Cloud, Record
from dlnb.workers.rounds import Round, pauses
from dlnb.workers.statuses import ENDED
from dlnb.workers.worker import Worker

PATIENCE = 1200.0  # Seconds for instances to end.
_PASSING = ("DependencyViolation", "InvalidInstanceID.NotFound", "InvalidGroup.NotFound")


def account_of(record: Record) -> Account:
    """In another account the cluster would seem to be gone, while it bills."""
    assert record.cloud
    account = Account(record.cloud.profile, record.cloud.region)
    if account.number != record.cloud.account:
        where = f"{record.name} is in the AWS account {record.cloud.account}, and you are logged in to {account.number}"
        raise Denied(f"{where}. Log in to the first.")
    return account


class Ec2(Provider):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self._asking = threading.Lock()
        self._asked, self._mended = -60.0, False
        self._fates: dict[str, str] = {}

    @property
    def _cloud(self) -> Cloud:
        assert self.record.cloud
        return self.record.cloud

    def diagnose(self, worker: Worker) -> bool:
        with self._asking:
            if time.monotonic() - self._asked > 10:  # One answer serves all workers.
                self._mended = False
                with contextlib.suppress(Error):
                    self._mended = self._look(ignore)
                self._asked = time.monotonic()
            self._tell([worker])
            return self._mended and not worker.gone

    def reopen(self, workers: Sequence[Worker], allow_from: str | None, emit: Emit) -> None:
        if allow_from is not None:
            self.record.refresh()
            self._cloud.allow_from = request.network_of(allow_from)
            self.record.save()
        try:
            self._look(emit)
        except Error as error:  # SSH needs no AWS login, and may work as it is.
            emit(Noted(f"AWS could not be asked about {self.record.name}. {error}", warning=True))
        self._tell(workers)

    def _tell(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            if fate := self._fates.get(worker.place.instance):
                worker.gone = f"{worker.title} {fate}."

    def _look(self, emit: Emit) -> bool:
        """Notes which instances have ended, and admits this machine's present address. Returns whether that is new."""
        account, cloud = account_of(self.record), self._cloud
        found = {each["InstanceId"]: each for each in tags.instances(account, self.record.id)}
        for name in (place.instance for place in self.record.places):
            if name not in found or not tags.runs(found[name]):
                self._fates[name] = tags.fate(found.get(name))
        running = [each for each in found.values() if tags.runs(each)]
        if not running or not self.record.is_kept:
            return False
        address = cloud.allow_from or network.own_address(
            running[0]["PrivateIpAddress"] if cloud.order.private else None
        )
        groups = tags.groups(account, self.record.id)
        changed = any([network.admit(account, group, address, cloud.order.count > 1) for group in groups])  # noqa: C419
        if changed:
            emit(Noted(f"SSH is now open to {address} alone."))
        return changed

    def extend(self, workers: Sequence[Worker], by: str, emit: Emit) -> None:
        more = request.seconds("by", by, least=1)
        self.record.refresh()
        self.move_end(workers, self._cloud.deadline + more, emit)
        emit(Noted(f"{self.record.name} now ends at {format_moment(self._cloud.deadline)} at the latest."))

    def move_end(self, workers: Sequence[Worker], deadline: float, emit: Emit) -> None:
        """The guards first: they are what counts. A second try sets the same end, so none is extended twice."""
        reachable = [worker for worker in workers if worker.place.code]
        answers = Round(reachable).each(lambda worker: worker.ask("set_limits", limits={"deadline": deadline}))
        for worker, answer in zip(reachable, answers, strict=True):
            if isinstance(answer, Error) and (not worker.gone or all(each.gone for each in reachable)):
                answer.add_note(f"It still ends at {format_moment(self._cloud.deadline)}.")
                raise answer
        self._cloud.deadline = round(deadline)
        self.record.save()
        living = [worker for worker in workers if not worker.gone]
        with contextlib.suppress(Error):  # The tag only informs other machines.
            marks = tags.listed({tags.DEADLINE: f"{deadline:.0f}"})
            account_of(self.record).call("ec2", "CreateTags", Resources=[w.place.instance for w in living], Tags=marks)
        for job in living[0].ask("list_jobs") if reachable else ():
            if job["status"] not in ENDED and job["expires"] and job["expires"] < deadline:
                words = f"Job {job['number']}'s access to S3 still ends at {format_moment(job['expires'])}."
                emit(Noted(f"{words} After that its outputs stay on the worker, for cluster.get.", warning=True))

    def terminate(self, workers: Sequence[Worker], emit: Emit) -> None:
        """The group goes last. AWS keeps it while an instance has it, even one that no listing shows yet."""
        account, cluster = account_of(self.record), self.record.id
        for pause in pauses(PATIENCE):
            try:
                found = [each for each in tags.instances(account, cluster) if each["State"]["Name"] != "terminated"]
                if living := [each["InstanceId"] for each in found if tags.lives(each)]:
                    account.call("ec2", "TerminateInstances", InstanceIds=living[:1000])
                    emit(Stage(f"Waiting for {self.record.name} to shut down"))
                if not found:
                    for group in tags.groups(account, cluster):
                        account.call("ec2", "DeleteSecurityGroup", GroupId=group["GroupId"])
                    return
            except Error as error:
                if code_of(error) not in _PASSING:
                    raise
            time.sleep(pause)
        raise TimedOut(f"After {PATIENCE / 60:g} minutes, AWS still has instances or the group of {self.record.name}.")
