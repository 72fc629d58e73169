"""Sets each instance's shutdown behavior to "stop" while it may hold results, and to "terminate" otherwise.

The guard has no credentials, so it can only shut down. The steps are ordered so that the kernel can die between any
two. At worst, an empty instance stops, or an instance with results keeps running when idle.
"""

import atexit
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Sequence

from dlnb.core.errors import Denied, Error, Lost
from dlnb.core.events import Noted
from dlnb.core.units import format_dollars, format_moment
from dlnb.workers.aws import instance_states
from dlnb.workers.aws.account import Account
from dlnb.workers.install import worker_setup
from dlnb.workers.protocol.events import Emit
from dlnb.workers.protocol.job_status import ENDED
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.state.instance_list import Instance
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

QUIET = 1.0  # Seconds after work until a worker is asked whether it holds results.
LINGER = 120.0  # Seconds after work until "terminate" is restored. A cell that comes sooner needn't wait for AWS.
_RETRY = 60.0  # After AWS has refused a change, calls don't ask again for this many seconds.
_LAST_MINUTES = 120  # Seconds that a restarted instance still runs once everything is fetched.
_waiting: weakref.WeakSet["Shutdown"] = weakref.WeakSet()


class Shutdown:
    def __init__(self, record: ClusterRecord) -> None:
        self._record, self._cloud = record, record.ec2
        self._refusal, self._refused_at, self._last_warning = "", -math.inf, ""
        self._changed = threading.Condition()
        self._checks: list[tuple[float, bool]] = []  # When each check is due, and whether it changes AWS's setting.
        self._to_check: set[Worker] = set()
        self._thread: threading.Thread | None = None

    def set_to_stop(self, workers: Sequence[Worker], emit: Emit, job: bool) -> None:
        """Sets the workers to stop, or warns why they can't. The caller holds `instance_list.at_work`."""
        known = instance_list.read(self._record)
        own = {worker: known[worker.place.instance] for worker in workers}
        obstacle = self._why_cannot_stop(list(own.values()))
        if not obstacle and not job and time.monotonic() - self._refused_at < _RETRY:
            obstacle = self._refusal
        unset = [] if obstacle else _not_set_to_stop(own)
        if unset or any(each.empty for each in own.values()):
            with instance_list.changing(self._record) as known:
                for worker in workers:
                    known[worker.place.instance].empty = False
                for worker in unset:
                    known[worker.place.instance].on_shutdown = "unknown"
        if unset and (obstacle := self._ask_to_stop(unset, own)):
            self._refusal, self._refused_at = obstacle, time.monotonic()
        if obstacle and (job or obstacle != self._last_warning):
            self._last_warning, end = obstacle, format_moment(self._cloud.deadline)
            fate = f"{self._record.name} terminates at its max_time, {end}, and results not fetched by then are lost"
            emit(Noted(f"{obstacle} {fate}. Until then, a worker that holds results is not ended when idle.", True))
        elif job:
            cost = next((each.monthly for each in own.values()), None)
            kept = "its disk, which AWS bills for" if cost is None else f"its disk, for {format_dollars(cost)} a month"
            emit(Noted(f"A worker that holds results stops at idle or max_time. It keeps {kept}, until you fetch."))

    def try_again(self, workers: Sequence[Worker], emit: Emit) -> None:
        """Retries "stop" for workers that got work while AWS refused it. The login or policy may be fixed now."""
        with instance_list.at_work(self._record):
            known = instance_list.read(self._record)
            own = {worker: known[worker.place.instance] for worker in workers}
            at_risk = {worker: it for worker, it in own.items() if it.state == "running" and not it.empty}
            exposed = [worker for worker, instance in at_risk.items() if instance.on_shutdown != "stop"]
            if not exposed or self._why_cannot_stop(list(own.values())):
                return
            instance_list.update(self._record, [worker.place.instance for worker in exposed], on_shutdown="unknown")
            if not self._ask_to_stop(exposed, own):
                self._refused_at = -math.inf
                emit(Noted(f"The workers of {self._record.name} now stop at their limits, and keep their results."))

    def _why_cannot_stop(self, own: list[Instance]) -> str:
        if self._cloud.order.spot:
            return "A spot instance can't stop and keep its disk."
        if not all(each.can_stop for each in own):
            return "Workers that an earlier dlnb launched can't stop and keep their disks."
        return ""

    def _ask_to_stop(self, workers: Sequence[Worker], before: dict[Worker, Instance]) -> str:
        """Returns the reason for a failure, or "". The work runs either way, since SSH needs no AWS login."""
        try:
            account = Account(self._cloud.profile, self._cloud.region)
        except Error as error:
            return _not_set(error)

        def change(worker: Worker) -> None:
            try:
                instance_states.set_shutdown(account, worker.place.instance, "stop")
            except Denied:
                instance_list.update(self._record, [worker.place.instance], on_shutdown=before[worker].on_shutdown)
                raise
            with contextlib.suppress(Lost):  # The work itself will report that.
                self._tell_guard(worker)

        for worker, outcome in zip(workers, Parallel(workers).each(change), strict=True):
            if isinstance(outcome, Error):
                with contextlib.suppress(Lost):  # AWS also refuses for an ended instance, which needs no warning.
                    worker.ask("ping")
                    return _not_set(outcome)
        return ""

    def _tell_guard(self, worker: Worker) -> None:
        """Lets the guard shut down despite results. This is safe only once AWS is set to stop the instance."""
        worker.ask("set_limits", limits={"stops": 1})
        instance_list.update(self._record, [worker.place.instance], on_shutdown="stop")

    def check(self, workers: Sequence[Worker], tell_aws: bool = True) -> None:
        """Records which workers are empty, and with `tell_aws` sets those to terminate. A failure loses nothing."""
        for worker in workers:
            with contextlib.suppress(Error, OSError), instance_list.between_work(self._record) as free:
                if not free:  # The kernel that is at work will check afterwards.
                    return
                self._check(worker, tell_aws)

    def _check(self, worker: Worker, tell_aws: bool) -> None:
        name = worker.place.instance
        instance = instance_list.read(self._record)[name]
        resets = tell_aws and instance.on_shutdown != "terminate"
        # The agent of another version may not count the same things as results.
        if instance.state != "running" or (instance.empty and not resets) or not worker_setup.is_current(worker):
            return
        status = worker.ask("status")
        empty = not status["holds"] and all(job["status"] in ENDED for job in status["jobs"])
        if not (empty and resets):
            instance_list.update(self._record, [name], empty=empty)
            return
        instance_list.update(self._record, [name], empty=True, on_shutdown="unknown")
        end = instance.fetch_until and min(instance.fetch_until, round(time.time() + _LAST_MINUTES))
        worker.ask("set_limits", limits={"stops": 0} | ({"fetch-until": end} if end else {}))
        try:
            instance_states.set_shutdown(Account(self._cloud.profile, self._cloud.region), name, "terminate")
        except Denied:  # As with an expired login. The instance still stops, so the next work needn't call AWS.
            if instance.on_shutdown == "stop":
                self._tell_guard(worker)
            raise
        instance_list.update(self._record, [name], on_shutdown="terminate", fetch_until=end)

    def check_later(self, workers: Sequence[Worker]) -> None:
        """Runs `check` in the background, once no work has been sent for a while."""
        if self._cloud.order.spot:
            return
        with self._changed:
            now = time.monotonic()
            self._checks = [(now + QUIET, False), (now + min(LINGER, self._cloud.idle / 2), True)]
            self._to_check.update(workers)
            if not self._thread:
                self._thread = threading.Thread(target=self._check_when_due, name="dlnb-shutdown", daemon=True)
                _waiting.add(self)
                self._thread.start()
            self._changed.notify()

    def _check_when_due(self) -> None:
        while True:
            with self._changed:
                while self._checks and (left := self._checks[0][0] - time.monotonic()) > 0:
                    self._changed.wait(left)
                if not self._checks:
                    self._thread, self._to_check = None, set()
                    return
                tell_aws, workers = self._checks.pop(0)[1], list(self._to_check)
            self.check(workers, tell_aws)

    def finish(self, check: bool) -> None:
        """Cancels the scheduled checks. With `check`, runs one last check now."""
        with self._changed:
            self._checks, thread = [(0.0, True)] if check and self._checks else [], self._thread
            self._changed.notify()
        if thread:
            thread.join(15)  # A worker that doesn't answer must not hold up the program's exit.


def _not_set_to_stop(own: dict[Worker, Instance]) -> list[Worker]:
    """Another machine may have set "terminate" since this one set "stop". It tells the guard first."""
    believed = [worker for worker, each in own.items() if each.on_shutdown == "stop"]
    answers = dict(zip(believed, Parallel(believed).ask("is_set_to_stop"), strict=True))
    return [worker for worker in own if answers.get(worker) is not True]  # An error is no proof.


def _not_set(error: Error) -> str:
    again = "When that is fixed, attach to the cluster, which tries again."
    return f"The workers could not be set to stop and keep their disks. {str(error).strip()} {again}"


@atexit.register
def finish_all() -> None:
    """Runs the pending checks at exit, since a script or a command ends before they are due."""
    for each in list(_waiting):
        each.finish(check=True)
