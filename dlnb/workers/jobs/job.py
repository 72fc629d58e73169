"""A submitted job. Its state is on the workers, or in the archive once fetched, so any kernel can read it."""

import codecs
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlnb.core.errors import Error, Failed, Lost, Missing
from dlnb.core.events import Noted
from dlnb.core.lines import final_lines
from dlnb.workers import view
from dlnb.workers.calls import remote_errors
from dlnb.workers.protocol import file_stream, pickling
from dlnb.workers.protocol.events import Emit, Printed, Stage, first_few
from dlnb.workers.protocol.job_status import CHECKPOINT, ENDED, Report, status_of
from dlnb.workers.provider import Provider
from dlnb.workers.results import fetch_checkpoints, fetch_results
from dlnb.workers.state import job_archive
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

RECONNECTING = 60.0  # Seconds that `wait` tries to reach a silent worker.
_PIECE, _RECENT = 1 << 22, 8000  # Bytes of log per request, and bytes of earlier output that `wait` shows.


class Job:
    def __init__(self, workers: Sequence[Worker], provider: Provider, number: int) -> None:
        self._workers, self._provider, self._number, self._title = workers, provider, number, ""
        self._entries = [job_archive.Entry(worker.record, number, worker.index) for worker in workers]
        self._reports: list[Report] = []
        self._results: list[Any] | None = None
        self._collected = False
        self._logs = [bytearray() for _ in workers]

    def __repr__(self) -> str:
        status = self.status
        return f"<job {self._number} ({self._title}) on {self._workers[0].record.name}: {status}>"

    @property
    def status(self) -> str:
        """queued, running, finished, failed, cancelled, stopped (by a spot notice, max_time or idle) or lost."""
        status = self._poll_status()
        return "stopped" if status == "lost" and self._stopped_workers() else status

    def _stopped_workers(self) -> list[Worker]:
        """The workers whose report is missing because they are switched off."""
        pairs = zip(self._workers, self._reports, strict=True)
        return [worker for worker, report in pairs if isinstance(report, Error) and worker.stopped and not worker.gone]

    def _is_archived(self) -> bool:
        """Whether the job is in the local archive, so that no worker has to be asked."""
        return all(entry.read()["ended"] for entry in self._entries)

    def _wake(self, emit: Emit) -> None:
        if not self._is_archived():
            fetch_results.wake(self._workers, self._provider, emit)

    def _poll_status(self) -> str:
        self._poll([0] * len(self._workers), 0)
        return status_of(self._reports)

    def _has_ended(self) -> bool:
        """Asks the workers. One that doesn't answer is not waited for."""
        self._poll_status()
        return all(map(_is_over, self._reports))

    def logs(self) -> str:
        """All that the job has printed so far, worker after worker."""
        __tracebackhide__ = True
        with view.showing() as emit:
            self._wake(emit)
        notes = self._read_logs()
        return "".join(final_lines(log.decode(errors="replace")) for log in self._logs) + notes

    def _read_logs(self) -> str:
        while True:
            pieces = self._poll([len(log) for log in self._logs], _PIECE)
            for log, piece in zip(self._logs, pieces, strict=True):
                log += piece
            if all(len(piece) < _PIECE for piece in pieces):
                lost = [each for each in self._reports if isinstance(each, Error)]
                return "".join(f"dlnb: the log may be incomplete. {each}\n" for each in lost)

    def _tail(self, worker: int) -> str:
        return self._read(self._workers[worker], -_RECENT, _RECENT)[1].decode(errors="replace")

    def _read(self, worker: Worker, offset: int, most: int, journal: bool = False) -> tuple[Any, bytes]:
        entry = self._entries[worker.index]
        if (kept := entry.read())["ended"]:
            if kept["gone"]:
                raise Lost(kept["gone"])
            piece, offset = file_stream.read_piece(entry.folder / ("journal" if journal else "log"), offset, most)
            return kept["report"] and kept["report"] | {"offset": offset}, piece
        with worker.connect() as link:
            link.send({"do": "read_job", "number": self._number, "offset": offset, "most": most, "journal": journal})
            message, body = link.receive()
            return link.answer() if "log" in message else None, bytes(body)

    def cancel(self) -> None:
        """Ends the job and every process that it started, and waits for that. Its outputs are still uploaded."""
        if self._is_archived():
            return
        outcomes = Parallel(self._workers).ask("cancel", number=self._number)
        for worker, outcome in zip(self._workers, outcomes, strict=True):
            if isinstance(outcome, Error) and not worker.gone:
                outcome.add_note("The job is cancelled on the workers that answered.")
                raise outcome
        while not self._has_ended():
            time.sleep(0.1)

    def wait(self) -> list[Any]:
        """Shows the job's output until it ends, fetches its outputs, and returns its results by rank.

        Raises if the job did not finish. An interrupt stops only the waiting, and the job goes on.
        """
        __tracebackhide__ = True
        with view.showing() as emit:
            if not self._collected:
                self._wake(emit)
                self._follow(emit)
                self._collect(emit)
            return self._return_or_raise(emit)

    def _poll(self, offsets: list[int], most: int) -> list[bytes]:
        """Updates the reports, returns each worker's next piece of log, and advances `offsets` past it."""
        pieces = [b""] * len(self._workers)

        def ask(worker: Worker) -> Any:
            report, pieces[worker.index] = self._read(worker, offsets[worker.index], most)
            offsets[worker.index] = report["offset"] if report else 0
            return report

        self._reports = Parallel(self._workers).each(ask)
        self._title = next((each["title"] for each in self._reports if isinstance(each, dict)), self._title)
        return pieces

    def _follow(self, emit: Emit) -> None:
        offsets, pause = [-_RECENT] * len(self._workers), 0.02
        decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self._workers]
        heard = time.monotonic()
        try:
            emit(Stage(f"Waiting for job {self._number}", prints=True))
            while True:
                pieces = self._poll(offsets, _PIECE)
                for decoder, piece in zip(decoders, pieces, strict=True):
                    emit(Printed("stdout", decoder.decode(piece)))
                if self._stopped_workers():
                    self._wake(emit)
                    if not self._stopped_workers():
                        heard = time.monotonic()
                        continue
                pairs = zip(self._workers, self._reports, strict=True)
                silent = [report for worker, report in pairs if isinstance(report, Error) and not worker.gone]
                is_unreachable = bool(silent) and status_of(self._reports) == "lost"
                heard = heard if is_unreachable else time.monotonic()
                if time.monotonic() - heard > RECONNECTING or (silent and not isinstance(silent[0], Lost)):
                    silent[0].add_note("The job may still be running. job.wait() tries again.")
                    raise silent[0]
                has_whole_log = all(len(piece) < _PIECE for piece in pieces)
                if has_whole_log and not is_unreachable and all(map(_is_over, self._reports)):
                    return
                self._stop_the_rest()
                time.sleep(pause := min(0.5, pause * 1.3))
        except KeyboardInterrupt:
            emit(Noted(f"Job {self._number} goes on. job.cancel() ends it."))
            raise

    def _stop_the_rest(self) -> None:
        """After a failure, cancels the job on all workers if they can't reach each other to do so."""
        if any(isinstance(each, dict) and each["status"] == "failed" and not each["linked"] for each in self._reports):
            Parallel(self._workers).ask("cancel", number=self._number)

    def _collect_detached(self, emit: Emit) -> str | None:
        """Collects a detached run that has ended on worker 0. Returns why it ended, or None if it was cancelled."""
        limit = time.monotonic() + 5
        while not self._has_ended():
            if time.monotonic() > limit:  # The other workers are waiting for a driver that never started.
                Parallel(self._workers[1:]).ask("cancel", number=self._number)
            time.sleep(0.1)
        if not isinstance(report := self._reports[0], dict):
            raise report or Missing(f"There is no job {self._number}.")
        self._collect(emit, quietly=True)
        return None if report["status"] == "cancelled" else str(report["reason"])

    def _fetch_save(self, emit: Emit) -> Path | None:
        """Fetches the latest checkpoint of a detached run, which may still be running. Returns its folder or None."""
        leader, entry = self._workers[0], self._entries[0]
        with entry.lock():
            if not entry.read()["ended"] and (report := self._read(leader, 0, 0)[0]):
                parallel = Parallel([leader], emit)
                parallel.all(lambda worker: fetch_checkpoints.fetch(worker, report, parallel))
        return self._saved_in()

    def _saved_in(self) -> Path | None:
        place = self._entries[0].read()["outputs"].get(CHECKPOINT)
        return Path(place) if place else None

    def _collect(self, emit: Emit, terminating: bool = False, quietly: bool = False) -> None:
        """Fetches the job's outputs, return values and log from the workers on which it has ended.

        `terminating` means that the workers are about to end. With `quietly`, the caller says where a checkpoint went.
        """
        reports, is_new = list(self._reports), not self._is_archived()
        if is_new:
            emit(Stage(f"Fetching job {self._number}'s results"))
        parallel = Parallel([each for each in self._workers if _is_over(reports[each.index])], emit, awake=is_new)
        again = not terminating
        parallel.all(lambda worker: fetch_results.job(worker, self._number, reports[worker.index], parallel, again))
        known = {worker: each for worker, each in zip(self._workers, reports, strict=True) if isinstance(each, dict)}
        for worker, report in known.items():
            for note in fetch_results.locations(worker, report):
                if note.warning or not quietly:
                    emit(note)
        if not terminating:
            self._warn_about_outputs(list(known.values()), emit)
            if is_new:
                fetch_results.review_marks(self._workers)
                self._provider.results_fetched(self._workers)
            self._collected = self._is_archived()

    def _warn_about_outputs(self, reports: list[dict[str, Any]], emit: Emit) -> None:
        present = {name for each in reports for name in each.get("present", ())}
        missing = [name for name in (reports[0]["outputs"] if reports else ()) if name not in present]
        if missing and status_of(self._reports) == "finished":
            emit(Noted(f"Job {self._number} wrote no {', '.join(missing)} in its working folder.", warning=True))
        left = sorted({name for each in reports for name in each.get("left", ())})
        if left and self._workers[0].record.exists_here:
            words = f"Job {self._number} also wrote {first_few(left)}, not among its outputs."
            emit(Noted(f"{words} cluster.get({f'job-{self._number}/{left[0]}'!r}) fetches it, and so does terminate."))

    def _returned(self) -> list[Any]:
        if self._results is None:
            size = max((each["size"] for each in self._reports if isinstance(each, dict)), default=0)
            paths = {int(path.stem): path for entry in self._entries for path in entry.folder.glob("*.pkl")}
            try:
                self._results = [pickling.load(paths[rank]) if rank in paths else None for rank in range(size)]
            except Exception as error:
                kept = f"It is kept in {self._entries[0].folder.parent}, for a kernel that has what it needs."
                raise Failed(f"Job {self._number}'s result can't be unpickled here: {error!r}. {kept}") from error
        return self._results

    def _return_or_raise(self, emit: Emit) -> list[Any]:
        status, known = status_of(self._reports), [each for each in self._reports if isinstance(each, dict)]
        deciding = [each for each in known if each["status"] == status]
        decisive = min(deciding, key=lambda each: each.get("at", 0), default={})
        problems = [problem for each in known for problem in each.get("problems", ())]
        if status == "lost":
            cause = next((each for each in self._reports if isinstance(each, Error)), decisive.get("reason", ""))
            raise Lost(f"Job {self._number} is lost. {cause}")
        if decisive.get("failure"):
            raise remote_errors.raised(decisive["failure"], f"Job {self._number}: rank")
        if status == "stopped" and all(each.get("clean") for each in known):
            emit(Noted(f"Job {self._number} returned, but perhaps before its end. {decisive['reason']}", warning=True))
        elif status != "finished":
            words = {"failed": "failed", "cancelled": "was cancelled", "stopped": "did not finish"}[status]
            raise Failed(" ".join(filter(None, [f"Job {self._number} {words}.", decisive.get("reason"), *problems])))
        if problems and self._workers[0].record.exists_here:
            raise Failed(f"{problems[0]} It is still on the worker, and cluster.get fetches it.")
        if problems:
            folders = [kept["folder"] for entry in self._entries if (kept := entry.read())["rescued"]]
            raise Failed(f"{problems[0]} It is in {folders[0]}." if folders else problems[0])
        return self._returned()


def _is_over(report: Report) -> bool:
    return not isinstance(report, dict) or report["status"] in ENDED
