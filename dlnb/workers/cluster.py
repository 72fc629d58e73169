"""The `Cluster` class: runs calls and jobs on local, SSH or EC2 workers, and moves files to and from them."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from dlnb.core.errors import BadType, BadValue, Busy, Error, Missing, Unusable
from dlnb.core.events import Noted
from dlnb.core.interrupts import interrupt_safe
from dlnb.workers import view
from dlnb.workers.calls import payload, rank_layout
from dlnb.workers.calls.module_state.changes import Tracker
from dlnb.workers.calls.rank_processes import RankProcesses
from dlnb.workers.calls.run_call import Call
from dlnb.workers.cluster_status import ClusterStatus, build_status
from dlnb.workers.install import worker_setup
from dlnb.workers.jobs import enqueue
from dlnb.workers.jobs.job import Job
from dlnb.workers.protocol.events import Emit, Stage, ignore
from dlnb.workers.protocol.job_status import ENDED
from dlnb.workers.provider import Provider
from dlnb.workers.results import fetch_results
from dlnb.workers.state import job_archive
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.transport import transfers
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

_open: weakref.WeakValueDictionary[Path, "Cluster"] = weakref.WeakValueDictionary()


def cluster_of(record: ClusterRecord) -> "Cluster":
    """Returns the record's existing `Cluster`, so that running a cell again keeps the workers' variables."""
    cluster = _open.get(record.folder)
    if cluster is None or cluster._ended:
        cluster = _open[record.folder] = Cluster(record)
    elif not record.exists_here and not cluster._launching:
        vars(cluster._record).update(vars(record))
    elif not cluster._launching:
        cluster._record.refresh()
    return cluster


def from_archive(name: str) -> "Cluster | None":
    """The latest cluster of this name that has ended, if any of its jobs is kept on this machine."""
    record = job_archive.named(name)
    if record is None or record.exists_here:
        return None
    cluster = Cluster(record)
    cluster._end()
    return cluster


def being_launched(name: str) -> "Cluster | None":
    return next((each for each in list(_open.values()) if each.name == name and each._launching), None)


class Cluster:
    """Made by dlnb.workers.ec2, ssh, local and attach. As a context manager it terminates at the end."""

    def __init__(self, record: ClusterRecord) -> None:
        self._record, self._provider = record, provider_of(record)
        self._known: list[Worker] = []
        self._jobs: dict[int, Job] = {}
        self._layouts: dict[tuple[int, ...], rank_layout.Layout] = {}
        self._modules = Tracker(training=False)  # The module changes that the workers' processes have received.
        self._calling = threading.Lock()
        self._launching = self._ended = False
        self._shown_in: int | None = None  # The number of the cell that shows this cluster's panel.
        self._remark = ""  # The last listing's remark, such as "from elsewhere".

    @property
    def name(self) -> str:
        return self._record.name

    def __len__(self) -> int:
        return self._record.cloud.order.count if self._record.cloud else len(self._record.places)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        self.terminate()

    def __reduce__(self) -> Any:
        raise BadType("a cluster stays in its own process, and dlnb.workers.attach(name) opens it in another")

    def __repr__(self) -> str:
        return view.summary(self._status(ask=False))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if view.is_this_cell(self._shown_in):
            return {"text/plain": f"<cluster {self.name}>"}  # Its state would go stale below the live panel.
        status = self._status()
        return {"text/plain": view.summary(status), "text/html": view.page(status)}

    def run(self, function: Callable[..., Any], *args: Any, per_gpu: bool = False) -> list[Any]:
        """Calls `function(*args)` on every worker, or for every GPU, and returns the results by rank."""
        __tracebackhide__ = True
        with view.showing() as emit:
            return self._call(function, args, per_gpu, emit)

    def _call(
        self, function: Callable[..., Any], args: Any, per_gpu: bool, emit: Emit, imports: Iterable[str] = ()
    ) -> list[Any]:
        if not callable(function):
            kind = type(function).__name__
            raise BadType(f"run takes a function, then its arguments; got a {kind}. Pass f, not f().")
        workers = self._ready(emit, pickling=True)
        with self._only_call():
            emit(Stage(f"Running on {self.name}", prints=True))
            sizes = tuple(rank_layout.counts(workers, per_gpu))
            if sizes not in self._layouts:
                ports = Parallel(workers).all(lambda worker: worker.ask("ports", count=sizes[worker.index] + 1))
                self._layouts[sizes] = rank_layout.arrange(workers, sizes, ports)
            with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
                packed = payload.pack(function, args, Path(scratch), imports, self._modules)
                with self._provider.expect_results(workers, emit):
                    return Call(workers, self._layouts[sizes], packed, Path(scratch, "results"), emit).run()

    @interrupt_safe
    def _only_call(self) -> Iterator[None]:
        if not self._calling.acquire(blocking=False):
            raise Busy(f"Another thread's call is running on {self.name}. Wait for it, or use submit, which queues.")
        try:
            yield
        except (Error, KeyboardInterrupt):
            self._layouts.clear()  # A rank that was stopped may still hold its port.
            raise
        finally:
            self._calling.release()

    def submit(
        self,
        function_or_script: Any,
        *args: Any,
        requirements: Any = None,
        inputs: Any = None,
        outputs: Any = None,
        retries: int = 0,
        per_gpu: bool = False,
    ) -> Job:
        """Queues a function, a script or a project's folder as a job, which outlives this kernel.

        `inputs` and `outputs` are local paths or s3:// addresses: one, a list, or a dict by their names in the
        job's working folder. `requirements` is a list or a file. A failed job starts again up to `retries` times.
        """
        __tracebackhide__ = True
        request = enqueue.Request(function_or_script, args, requirements, inputs, outputs, retries, per_gpu)
        with view.showing() as emit:
            workers = self._ready(emit, callable(function_or_script))
            return self._job(enqueue.submit(workers, self._provider, request, emit))

    def jobs(self) -> list[Job]:
        """Lists the jobs that any kernel has submitted to this cluster, oldest first."""
        kept = job_archive.numbers(self._record)
        if kept and (self._ended or not self._record.exists_here):
            return list(map(self._job, kept))
        with view.showing() as emit:
            queues = Parallel(self._ready(emit)).ask("list_jobs")
        answers = [each for each in queues if isinstance(each, list)]
        numbers = {*kept, *(job["number"] for jobs in answers for job in jobs)}
        if any(worker.stopped for worker in self._workers):  # Don't start a stopped worker just to list jobs.
            numbers.update(self._record.marked_jobs())
        elif not answers and isinstance(queues[0], Error) and not (kept and all(w.gone for w in self._workers)):
            raise queues[0]
        return list(map(self._job, sorted(numbers)))

    def _reports_of_worker0(self, emit: Emit) -> list[dict[str, Any]]:
        """Worker 0's report on each job. A stopped worker 0 is started only if it may hold results."""
        numbers = job_archive.numbers(self._record)
        kept = [job_archive.Entry(self._record, number, 0).read()["report"] for number in numbers]
        leader = self._workers[0]
        if self._record.exists_here and fetch_results.may_have_results(leader):
            self._wake(emit)
        try:
            return list(self._ready(emit)[0].ask("list_jobs"))
        except Error:
            if any(kept) and (leader.gone or leader.stopped or not self._record.exists_here):
                return list(filter(None, kept))
            raise

    def _job(self, number: int) -> Job:
        return self._jobs.setdefault(number, Job(self._workers, self._provider, number))

    def put(self, src: str | PathLike[str], dst: str | PathLike[str] | None = None) -> None:
        """Copies a file or a folder to every worker. A relative `dst` starts in the folder where calls run."""
        __tracebackhide__ = True
        with view.showing() as emit:
            transfers.put(self._ready(emit), *_paths(src, dst), emit)

    def get(self, src: str | PathLike[str], dst: str | PathLike[str] | None = None) -> list[Path]:
        """Copies a file or a folder from the workers that have it, and returns the paths written.

        Where several have it, worker 1's model.pt becomes model.worker1.pt. Where model.pt exists here and differs,
        it stays, and the new file becomes model.2.pt.
        """
        __tracebackhide__ = True
        with view.showing() as emit:
            paths = _paths(src, dst)
            self._wake(emit)
            fetched = transfers.get(self._ready(emit), *paths, emit)
            fetch_results.review_marks(self._workers)
            self._provider.results_fetched(self._workers)
            return fetched

    def _wake(self, emit: Emit) -> None:
        if self._record.ready:
            fetch_results.wake(self._workers, self._provider, emit)

    def _rank_processes(self, emit: Callable[[Any], None]) -> RankProcesses:
        def begin(worker: Worker) -> None:
            worker.ask("begin_work", origin=fetch_results.origin())
            fetch_results.mark_files(worker)

        def note(event: Any) -> None:
            if isinstance(event, Noted):  # Not a warning here, since the run saves to this machine.
                emit(Noted(event.text))

        workers = self._ready(ignore, pickling=True)
        with contextlib.ExitStack() as work:
            work.enter_context(self._provider.expect_results(workers, note))
            for worker, outcome in zip(workers, Parallel(workers).each(begin), strict=True):
                if outcome and not worker.gone:
                    raise outcome
            ranks = RankProcesses.on(workers, emit)
            # A worker that the run has lost is not asked, since it would only keep the notebook waiting.
            work.callback(lambda: fetch_results.review_files(ranks.live_workers()))
            ranks.on_close = work.pop_all().close
        return ranks

    def _get_quietly(self, src: str, dst: str) -> list[Path]:
        """Makes a temporary copy. The workers go on counting their files as unfetched."""
        self._wake(ignore)
        return transfers.get(self._ready(ignore), src, dst, ignore, keep=False)

    def _forget(self, path: str) -> None:
        """Tells the workers that `path` is no longer the only copy of its contents."""
        Parallel(self._workers).ask("forget", path=path)

    def _extend(self, by: str, emit: Emit) -> None:
        """Moves the deadline that `max_time` set, and restarts the idle timer."""
        if not self._record.cloud:
            raise BadValue(f"{self.name} is not on EC2, so it has no time limit to extend.")
        self._provider.extend(self._ready(emit), by, emit)

    def terminate(self, *, fetch: bool = True) -> None:
        """Ends the workers and all that runs on them, and waits for that.

        With `fetch`, jobs are cancelled and all results are fetched first. If that fails, nothing is terminated.
        """
        __tracebackhide__ = True
        with view.showing() as emit:
            self._terminate(emit, fetch)

    def _terminate(self, emit: Emit, fetch: bool = True) -> None:
        if self._ended:
            return
        if fetch:
            self._require_keys(emit)
        try:
            if fetch and self._record.ready and self._record.exists_here:
                self._fetch_everything(emit)
            emit(Stage(f"Terminating {self.name}"))
            self._provider.terminate(self._workers, emit)
        except (Error, KeyboardInterrupt) as error:
            if self._record.cloud:
                error.add_note(f"{self.name} may still be billing. `%ec2 terminate {self.name}` tries again.")
            raise
        job_archive.close(self._record)
        self._end()

    def _end(self) -> None:
        self._ended = True
        for worker in self._workers:
            worker.gone = f"{self.name} is terminated."
            worker.close_connections()

    def _require_keys(self, emit: Emit) -> None:
        """Raises if the SSH keys are not on this machine, unless the cluster has ended and so holds nothing."""
        if self._record.exists_here or not self._record.cloud or not self._record.places:
            return
        self._provider.reconnect(self._workers, None, emit)
        if not all(worker.gone for worker in self._workers):
            error = Unusable(
                f"{self.name} has no keys on this machine, so its results can't be fetched here yet. Run "
                f"`%ec2 attach {self.name}` first. With `fetch=False` it is terminated, and its results are lost."
            )
            error._left_unfetched = True
            raise error

    def _fetch_everything(self, emit: Emit) -> None:
        """Cancels the running jobs, which uploads their outputs, and fetches all that only the workers have."""
        try:
            answers = self._list_jobs_awake(emit)
            self._require_answers(answers)
            queues = {w: jobs for w, jobs in zip(self._workers, answers, strict=True) if isinstance(jobs, list)}
            reports = [report for jobs in queues.values() for report in jobs]
            running = {each["number"] for each in reports if each["status"] not in ENDED}
            for number in sorted(running, reverse=True):
                emit(Stage(f"Cancelling job {number}"))
                self._job(number).cancel()
            # Latest first, so that the latest of several jobs with the same output gets that path.
            for job in map(self._job, sorted({each["number"] for each in reports}, reverse=True)):
                # A kernel that follows a job may have fetched it since the cancel. This call still says where it went.
                if job._number in running or not job._is_archived():
                    job._poll_status()
                    self._require_answers(job._reports)
                    job._collect(emit, terminating=True)
            for worker in queues:
                fetch_results.rescue(worker, emit)
        except Error as error:
            error.add_note("Nothing is terminated. `fetch=False` terminates anyway, and loses the unfetched results.")
            error._left_unfetched = True
            raise
        if any(not each.get("fetched") for each in reports):
            folder = job_archive.folder_of(self._record)
            words = f"The logs and returned values of {self.name}'s jobs are kept in {folder}."
            emit(Noted(f"{words} job.wait(), job.logs(), `dlnb wait` and `dlnb logs` still give them."))

    def _list_jobs_awake(self, emit: Emit) -> list[Any]:
        """Starts stopped workers that may hold results. A failed request can reveal those of another machine."""
        if not any(map(fetch_results.may_have_results, self._workers)):
            answers = Parallel(self._ready(emit)).ask("list_jobs")
            if not any(map(fetch_results.may_have_results, self._workers)):
                return answers
        self._wake(emit)
        return Parallel(self._ready(emit)).ask("list_jobs")

    def _require_answers(self, answers: Sequence[Any]) -> None:
        """Raises if a worker that may hold results did not answer. A worker whose folder is gone holds none."""
        has_no_key = self._record.cloud and not (self._record.folder / "key").exists()
        for worker, answer in zip(self._workers, answers, strict=True):
            is_silent = isinstance(answer, Error) and not (worker.gone or isinstance(answer, Missing))
            if is_silent and (has_no_key or fetch_results.may_have_results(worker)):
                raise answer

    @property
    def _workers(self) -> list[Worker]:
        for index in range(len(self._known), len(self._record.places)):
            self._known.append(Worker(self._record, index, self._provider.diagnose))
        return self._known

    def _ready(self, emit: Emit, pickling: bool = False) -> list[Worker]:
        record, again = self._record, "Run the line that launched it again"
        if self._ended:
            raise Unusable(f"{self.name} is terminated. Launch it again.")
        if not record.exists_here:
            why = "it was terminated, or launched from another machine"
            fix = f" If it is still up, `%ec2 attach {self.name}` gets it back." if record.cloud else ""
            raise Unusable(f"{self.name} has no SSH keys on this machine: {why}.{fix}")
        if not record.ready:
            raise Unusable(f"{self.name} is half launched. {again} to finish the launch, or terminate it.")
        if pickling and record.minor != worker_setup.MINOR:
            versions = f"{self.name} has Python {record.minor}, and this is {worker_setup.MINOR}"
            raise Unusable(f"{versions}. {again} to change it.")
        worker_setup.renew(self._workers, emit)
        return self._workers

    def _status(self, ask: bool = True) -> ClusterStatus:
        ended = self._ended or (self._record.ready and not self._record.exists_here)
        answers = Parallel(self._workers).ask("status") if ask and self._record.ready and not ended else None
        return build_status(self._record, self._workers, answers, "terminated" if ended else self._remark)


def _paths(src: Any, dst: Any) -> tuple[str, str | None]:
    return transfers.path_argument(src, "src"), None if dst is None else transfers.path_argument(dst, "dst")


def provider_of(record: ClusterRecord) -> Provider:
    if record.cloud is None:
        return Provider(record)
    from dlnb.workers.aws.provider import Ec2

    return Ec2(record)
