"""Puts a job in every worker's queue."""

import contextlib
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from dlnb.core.checks import whole
from dlnb.core.errors import Error, Unusable
from dlnb.core.events import Noted
from dlnb.core.interrupts import deferred
from dlnb.workers.calls import payload, rank_layout
from dlnb.workers.install import requirements
from dlnb.workers.jobs import job_spec
from dlnb.workers.protocol import file_stream, no_overwrite
from dlnb.workers.protocol.events import Emit, Moved, Stage
from dlnb.workers.protocol.file_stream import is_s3
from dlnb.workers.provider import Provider
from dlnb.workers.results import fetch_results
from dlnb.workers.state import job_archive
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

_UNSIGNED: dict[str, Any] = {"inputs": {}, "outputs": {}, "expires": None}


@dataclass(frozen=True)
class DetachedSpec:
    """A detached training job. Only worker 0 has its files, inputs and outputs, and decides its outcome."""

    title: str
    files: list[file_stream.Entry]
    imports: set[str]


@dataclass(frozen=True)
class Request:
    work: Any
    args: Sequence[Any]
    requirements: Any = None
    inputs: Any = None
    outputs: Any = None
    retries: int = 0
    per_gpu: bool = False
    detached: DetachedSpec | None = None


def submit(workers: Sequence[Worker], provider: Provider, request: Request, emit: Emit) -> int:
    """Returns the job's number."""
    request = replace(request, retries=whole("retries", request.retries, least=0))
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        job = _Submission(workers, request, Path(scratch), emit)
        # One at a time, so that all workers have their jobs in the same order.
        lock = filelock.FileLock(workers[0].record.folder / "submit.lock")
        with lock, provider.expect_results(workers, emit, job=True):
            return job.send()


class _Submission:
    def __init__(self, workers: Sequence[Worker], request: Request, scratch: Path, emit: Emit) -> None:
        self._workers, self._request, self._emit, self._record = workers, request, emit, workers[0].record
        if detached := request.detached:
            packed = payload.pack(request.work, request.args, scratch, detached.imports)
            self._work = job_spec.Work(detached.title, packed, files=detached.files)
        else:
            self._work = job_spec.work_of(request.work, request.args, scratch)
        inputs, self._outputs = job_spec.places(request.inputs, "inputs"), job_spec.places(request.outputs, "outputs")
        self._files = [file_stream.list_entries(scratch)[0], *self._work.files]
        for name, place in inputs.items():
            self._files += [] if is_s3(place) else file_stream.list_entries(Path(place), name)
        for place in self._outputs.values():
            if not is_s3(place):
                job_spec.check_writable(place)
        lines = requirements.read(self._work.requirements if request.requirements is None else request.requirements)
        self._pins, self._lines = requirements.resolve(lines, self._record.pins)
        self._signed: list[dict[str, Any]] = [_UNSIGNED] * len(workers)
        if any(map(is_s3, [*inputs.values(), *self._outputs.values()])):
            from dlnb.workers.jobs import s3

            self._signed = s3.sign(self._record, inputs, self._outputs, emit)

    def send(self) -> int:
        sizes = rank_layout.counts(self._workers, self._request.per_gpu)
        queues = Parallel(self._workers).all(lambda worker: worker.ask("list_jobs"))
        number = 1 + max((job["number"] for jobs in queues for job in jobs), default=0)
        ports = Parallel(self._workers).all(lambda worker: worker.ask("ports", count=sizes[worker.index] + 2))
        ranks, sync = rank_layout.arrange(self._workers, sizes, ports), self._sync(ports[0][-1])
        packed, detached = self._work.payload, bool(self._request.detached)
        size = file_stream.size_of([*self._files, *packed.entries]) * (1 if detached else len(self._workers))
        self._emit(Stage(f"Sending {self._work.title}", size))
        parallel = Parallel(self._workers, self._emit, awake=True)

        def stage(worker: Worker) -> None:
            is_follower = detached and worker.index > 0
            signed, outputs = (_UNSIGNED, {}) if is_follower else (self._signed[worker.index], self._outputs)
            about = {"title": self._work.title, "size": sum(sizes), "outputs": outputs, "led": detached}
            about["origin"] = fetch_results.origin()
            spec = {
                "about": about | {"expires": signed["expires"], "linked": bool(sync) or detached},
                "script": self._work.script,
                "modules": [module.digest for module in packed.modules],
                "ranks": [each | {"DLNB_JOB": str(number)} for each in ranks[worker.index]],
                "retries": self._request.retries,
                "outputs": list(outputs),
                "gang": sync and sync | {"worker": worker.index},
            }
            changed = self._pins if self._lines or self._pins != self._record.pins else {}
            private = signed | {"requirements": self._lines, "pins": changed}
            with worker.connect() as link:
                packed.send_modules(worker, link)
                link.send({"do": "stage", "number": number, "spec": spec, "private": private})
                for entries in (packed.entries, self._files[:1] if is_follower else self._files):
                    file_stream.send(link, entries, lambda count: parallel.emit(Moved(count)))
                link.answer()

        earlier = self._earlier_outputs()
        parallel.all(stage)
        if earlier:
            job_archive.Entry(self._record, number, 0).update(earlier=earlier)
        self._record.unfetched(number).touch(0o600)
        self._enqueue(number)
        if not detached:
            self._emit(Noted(f"Job {number} is queued. {self._locations()}"))
        return number

    def _earlier_outputs(self) -> dict[str, no_overwrite.Stamps]:
        """For each local output, the files in its place that the job gets as its input."""
        earlier: dict[str, no_overwrite.Stamps] = {}
        for name, place in self._outputs.items():
            sent = [each._replace(path=each.path.absolute()) for each in self._files if each.size is not None]
            inner = [each for each in sent if each.path.is_relative_to(place)]
            stamps = {
                str(within): [no_overwrite.stamp_of(entry.path)]
                for entry in inner
                if PurePosixPath(entry.name) == name / (within := PurePosixPath(entry.path.relative_to(place)))
            }
            if stamps or (self._request.detached and not is_s3(place)):
                earlier[name] = stamps
        return earlier

    def _enqueue(self, number: int) -> None:
        """Queues the job on all workers. If that fails on any, cancels it on all."""
        try:
            with deferred():
                for worker in self._workers:
                    worker.ask("enqueue", number=number)
        except (Error, KeyboardInterrupt):
            for worker in self._workers:
                with contextlib.suppress(Error):
                    worker.ask("cancel", number=number)
            raise

    def _sync(self, port: int) -> dict[str, Any] | None:
        leader, *others = self._workers
        address = leader.place.address
        if others and not self._record.linked:
            with leader.connect() as link:
                link.ask("listen", port=port)
                reached = Parallel(others).all(lambda worker: worker.ask("reach", address=address, port=port))
                self._record.linked = all(reached)
                link.ask("listen", port=None)
            if not self._record.linked and self._request.detached:
                raise Unusable(f"The workers can't reach {address}. They must reach each other, on any port.")
            if not self._record.linked:
                words = "so each runs and retries by itself, and a failure stops the others only during job.wait()"
                self._emit(Noted(f"The workers can't reach {address}, {words}.", warning=True))
        if self._request.detached or not (others and self._record.linked):
            return None
        return {"address": address, "port": port, "token": secrets.token_hex(16), "size": len(self._workers)}

    def _locations(self) -> str:
        uploaded = [f"{name} goes to {place}" for name, place in self._outputs.items() if is_s3(place)]
        kept = [name for name, place in self._outputs.items() if not is_s3(place)]
        kept += ([] if self._work.script else ["what it returns"]) + ([] if self._outputs else ["files that it writes"])
        words = f"When it ends, {', '.join(uploaded)}. " if uploaded else ""
        if kept:
            fetch = "until you fetch them" if not self._outputs else "until job.wait() or `dlnb wait` fetches them"
            words += f"These will exist only on the workers' disks, {fetch}: {', '.join(kept)}."
        return words.strip()
