"""Manages a launched EC2 cluster: finds out why a worker is silent, and restarts, extends or terminates it."""

import contextlib
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from dlnb.core.errors import Denied, Error, TimedOut, Unusable
from dlnb.core.events import Noted
from dlnb.core.units import format_moment, plural
from dlnb.workers.aws import instance_states, network, request, restart, tags
from dlnb.workers.aws.account import Account, code_of, ignoring
from dlnb.workers.aws.shutdown import Shutdown
from dlnb.workers.protocol.events import Emit, Stage, ignore
from dlnb.workers.protocol.job_status import ENDED
from dlnb.workers.provider import Provider
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.state.instance_list import Instance
from dlnb.workers.transport.parallel import Parallel, pauses
from dlnb.workers.transport.worker import Worker

PATIENCE = 1200.0  # Seconds for instances to end.
_LISTING_LAG = 300.0  # Seconds for which an instance that was launched may not show in a listing.
_TRANSIENT = ("DependencyViolation", "InvalidInstanceID.NotFound")


def account_of(record: ClusterRecord) -> Account:
    """The cluster's own AWS account. From another account it would seem to be gone while it still bills."""
    account = Account(record.ec2.profile, record.ec2.region)
    if account.number != record.ec2.account:
        where = f"{record.name} is in the AWS account {record.ec2.account}, and you are logged in to {account.number}"
        raise Denied(f"{where}. Log in to the cluster's account.")
    return account


def may_be_unlisted(record: ClusterRecord) -> bool:
    """Whether the launch was sent so recently that AWS's listings may show neither its instances nor their group."""
    return bool(record.ec2.attempt) and not record.ready and time.time() - record.created < _LISTING_LAG


class Ec2(Provider):
    def __init__(self, record: ClusterRecord) -> None:
        super().__init__(record)
        self._asking = threading.Lock()
        self._asked, self._repaired = -60.0, False
        self._known: dict[str, Instance] = {}
        self._shutdown = Shutdown(record)

    def diagnose(self, worker: Worker) -> bool:
        with self._asking:
            # Reuse AWS's last answer, but for only a second if this worker has just failed for the first time.
            if time.monotonic() - self._asked > (10 if worker.lost or worker.stopped else 1):
                self._repaired = False
                with contextlib.suppress(Error):
                    self._repaired = self._look(ignore)
                self._asked = time.monotonic()
            self.mark_states([worker])
            return self._repaired and not worker.is_off

    def reconnect(self, workers: Sequence[Worker], allow_from: str | None, emit: Emit) -> None:
        if allow_from is not None:
            self.record.refresh()
            self.record.ec2.allow_from = request.network_of(allow_from)
            self.record.save()
        try:
            self._look(emit)
        except Error as error:  # SSH needs no AWS login, and may work as it is.
            emit(Noted(f"AWS could not be asked about {self.record.name}. {error}", warning=True))
        else:
            if self.record.ready and self.record.exists_here:
                self._shutdown.try_again(workers, emit)
        self.mark_states(workers)

    def mark_states(self, workers: Sequence[Worker], known: dict[str, Instance] | None = None) -> None:
        """Marks the workers that have stopped or ended, by what is `known` or else by what AWS said last."""
        self._known = self._known if known is None else known
        for worker in workers:
            if not (instance := self._known.get(worker.place.instance)):
                continue
            if worker.stopped and instance.state == "running":
                worker.lost = ""
            worker.instance, worker.stopped = instance, ""
            if instance.state == "ended":
                worker.gone = f"{worker.title} {instance.why}."
            elif instance.state == "stopped":
                fetch = " job.wait(), cluster.get and cluster.terminate() start it again, to fetch from it."
                disk = " It holds no results." if instance.empty else " It keeps its disk." + fetch * self.record.ready
                worker.stopped = f"{worker.title} {instance.why}.{disk}"

    def _describe(self, account: Account) -> list[dict[str, Any]]:
        found = tags.instances(account, self.record.id)
        self._known = instance_states.observe(self.record, found)
        return found

    def _look(self, emit: Emit) -> bool:
        """Records the instances' states and opens SSH to this machine. Returns whether any address has changed."""
        account, cloud, hosts = account_of(self.record), self.record.ec2, [place.host for place in self.record.places]
        running = [each for each in self._describe(account) if tags.is_running(each)]
        if not running or not self.record.exists_here:
            return False
        private_address = running[0]["PrivateIpAddress"] if cloud.order.private else None
        address = cloud.allow_from or network.own_address(private_address)
        groups = tags.groups(account, self.record.id)
        changed = any([network.admit(account, group, address, cloud.order.count > 1) for group in groups])  # noqa: C419
        if changed:
            emit(Noted(f"SSH is now open to {address} alone."))
        return changed or hosts != [place.host for place in self.record.places]

    def expect_results(self, workers: Sequence[Worker], emit: Emit, *, job: bool = False) -> ExitStack:
        workers = [worker for worker in workers if not worker.gone]
        with ExitStack() as work:
            work.callback(self._shutdown.check_later, workers)
            work.enter_context(instance_list.at_work(self.record))
            self._require_working(workers)
            self._shutdown.set_to_stop(workers, emit, job)
            return work.pop_all()

    def _require_working(self, workers: Sequence[Worker]) -> None:
        known, name = instance_list.read(self.record), self.record.name
        for worker in workers:
            instance = known[worker.place.instance]
            if instance.state == "stopped" or (instance.state == "running" and instance.fetch_until):
                what = instance.why or "had stopped, and was started again only so that results can be fetched"
                fix = f"`%ec2 terminate {name}` fetches what is left and ends the cluster. Then launch it again."
                raise Unusable(f"{worker.title} {what}. It runs no more work. {fix}")

    def results_fetched(self, workers: Sequence[Worker]) -> None:
        if not self.record.ec2.order.spot:
            self._shutdown.check([worker for worker in workers if not worker.is_off])

    def start_stopped(self, workers: Sequence[Worker], emit: Emit) -> None:
        silent = [worker for worker in workers if not (worker.gone or worker.is_answering)]
        if not silent or self.record.ec2.order.spot or not (self.record.ready and self.record.exists_here):
            return
        try:
            account = account_of(self.record)
            found = self._describe(account)
        except Error as error:
            known = instance_list.read(self.record)
            if not any(known[worker.place.instance].state == "stopped" for worker in silent):
                return  # SSH needs no AWS login, and may work as it is.
            error.add_note(f"{self.record.name} is stopped, and only AWS can start it. It keeps its disks.")
            raise
        self.mark_states(workers)
        own = {worker: self._known[worker.place.instance] for worker in silent if not worker.gone}
        if needed := [w for w, each in own.items() if (not each.empty if w.stopped else each.fetch_until)]:
            try:
                restart.start(self.record, account, needed, partial(self._look, emit), emit)
            finally:
                self.mark_states(workers, instance_list.read(self.record))
            self._shutdown.check_later(needed)
            found = self._describe(account)
        if self.terminate_empty(account, found, emit):
            self.mark_states(workers)

    def terminate_empty(self, account: Account, found: list[dict[str, Any]], emit: Emit) -> bool:
        """Terminates stopped instances that are known to hold nothing, if there are any, and marks them in `found`."""
        if not (stopped := [each["InstanceId"] for each in found if tags.state(each) == "stopped"]):
            return False
        instance_states.observe(self.record, found)  # Another machine may have given them work.
        with instance_list.changing(self.record) as known:
            if not (names := [name for name in stopped if known[name].empty]):
                return False
            account.call("ec2", "TerminateInstances", InstanceIds=names)
        emit(Noted(f"Terminated {plural(len(names), 'stopped worker')} of {self.record.name} that held no results."))
        for each in found:  # AWS's own listing may lag behind.
            if each["InstanceId"] in names:
                each.update(State={"Name": "shutting-down"}, StateReason={"Code": "Client.UserInitiatedShutdown"})
        self._known = instance_states.observe(self.record, found)
        return True

    def extend(self, workers: Sequence[Worker], by: str, emit: Emit) -> None:
        more = request.seconds("by", by, least=1)
        self.record.refresh()
        self.set_deadline(workers, self.record.ec2.deadline + more, emit)
        emit(Noted(f"{self.record.name} now ends at {format_moment(self.record.ec2.deadline)} at the latest."))

    def set_deadline(self, workers: Sequence[Worker], deadline: float, emit: Emit) -> None:
        """Sets the deadline on the guards first, since they enforce it. It is absolute, so a retry is harmless."""
        known = instance_list.read(self.record)
        own = {worker: known[worker.place.instance] for worker in workers}
        if not (workers := [w for w, each in own.items() if each.state != "stopped" and not each.fetch_until]):
            self._require_working(list(own))
        reachable = [worker for worker in workers if worker.place.code]
        answers = Parallel(reachable).ask("set_limits", limits={"deadline": deadline})
        for worker, answer in zip(reachable, answers, strict=True):
            if isinstance(answer, Error) and (not worker.is_off or all(each.is_off for each in reachable)):
                answer.add_note(f"It still ends at {format_moment(self.record.ec2.deadline)}.")
                raise answer
        self.record.ec2.deadline = round(deadline)
        self.record.save()
        living = [worker for worker in workers if not worker.is_off]
        with contextlib.suppress(Error):  # The tag only informs other machines.
            marks = tags.listed({tags.DEADLINE: f"{deadline:.0f}"})
            account_of(self.record).call("ec2", "CreateTags", Resources=[w.place.instance for w in living], Tags=marks)
        for job in living[0].ask("list_jobs") if reachable else ():
            if job["status"] not in ENDED and job["expires"] and job["expires"] < deadline:
                words = f"Job {job['number']}'s access to S3 still ends at {format_moment(job['expires'])}."
                emit(Noted(f"{words} After that its outputs stay on the worker, for cluster.get.", warning=True))

    def terminate(self, workers: Sequence[Worker], emit: Emit) -> None:
        """Deletes the security group last. AWS refuses that while any instance uses it, even an unlisted one."""
        account, cluster = account_of(self.record), self.record.id
        self._shutdown.finish(check=False)
        for pause in pauses(PATIENCE):
            try:
                found = [each for each in tags.instances(account, cluster) if each["State"]["Name"] != "terminated"]
                if living := [each["InstanceId"] for each in found if tags.exists(each)]:
                    account.call("ec2", "TerminateInstances", InstanceIds=living[:1000])
                    emit(Stage(f"Waiting for {self.record.name} to shut down"))
                if not found:
                    return self._delete_groups(account)
            except Error as error:
                if code_of(error) not in _TRANSIENT:
                    raise
            time.sleep(pause)
        raise TimedOut(f"After {PATIENCE / 60:g} minutes, AWS still has instances or the group of {self.record.name}.")

    def _delete_groups(self, account: Account) -> None:
        record, names = self.record, [each["GroupId"] for each in tags.groups(account, self.record.id)]
        if not names and may_be_unlisted(record):
            names = (record.ec2.attempt or {})["NetworkInterfaces"][0]["Groups"]
        for name in names:
            with ignoring("InvalidGroup.NotFound"):
                account.call("ec2", "DeleteSecurityGroup", GroupId=name)
