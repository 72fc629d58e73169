"""A submitted job. Its state is on the workers, so any kernel can ask for it."""

import codecs
import contextlib
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dlnb.core.errors import Error, Failed, Lost, Missing
from dlnb.core.events import Noted
from dlnb.core.lines import settled
from dlnb.workers import calls, failures, shipping, transfers, view
from dlnb.workers.events import Emit, Printed, Stage, ignore
from dlnb.workers.rounds import Round
from dlnb.workers.statuses import ENDED, Report, status_of
from dlnb.workers.submission import is_s3
from dlnb.workers.worker import Worker

RECONNECTING = 60.0  # Seconds that `wait` tries to reach a silent worker.
_PIECE, _RECENT = 1 << 22, 8000  # Bytes of log: in one request, and shown of what came before `wait`.


class Job:
    def __init__(self, workers: Sequence[Worker], number: int, title: str = "") -> None:
        self._workers, self._number, self._title = workers, number, title
        self._reports: list[Report] = []
        self._results: list[Any] | None = None
        self._logs = [bytearray() for _ in workers]  # Kept once it has ended, for after the cluster has.

    def __repr__(self) -> str:
        status = self.status
        return f"<job {self._number} ({self._title}) on {self._workers[0].record.name}: {status}>"

    @property
    def status(self) -> str:
        """queued, running, finished, failed, cancelled, stopped (by a spot notice or max_time) or lost."""
        return self._renewed() if self._results is None else status_of(self._reports)

    def _renewed(self) -> str:
        self._poll([0] * len(self._workers), 0)
        return status_of(self._reports)

    def logs(self) -> str:
        """All that the job has printed so far, worker after worker."""
        notes = self._read_logs()
        return "".join(settled(log.decode(errors="replace")) for log in self._logs) + notes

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

    def _read(
        self, worker: Worker, offset: int, most: int, journal: bool = False
    ) -> tuple[dict[str, Any] | None, bytes]:
        with worker.talk() as link:
            link.send({"do": "read_job", "number": self._number, "offset": offset, "most": most, "journal": journal})
            message, body = link.receive()
            return link.answer() if "log" in message else None, bytes(body)

    def cancel(self) -> None:
        """Ends it, with every process that it started, and waits for that. Its outputs are still uploaded."""
        outcomes = Round(self._workers).each(lambda worker: worker.ask("cancel", number=self._number))
        for worker, outcome in zip(self._workers, outcomes, strict=True):
            if isinstance(outcome, Error) and not worker.gone:
                outcome.add_note("The job is cancelled on the workers that answered.")
                raise outcome
        while self.status != "lost" and not all(map(_is_over, self._reports)):
            time.sleep(0.1)

    def wait(self) -> list[Any]:
        """Shows its output until it ends, fetches its outputs, and returns its results by rank.

        Raises if it did not finish. An interrupt ends the waiting, and not the job.
        """
        __tracebackhide__ = True
        with view.showing() as emit:
            if self._results is None:
                self._follow(emit)
                self._collect(emit)
            return self._verdict(emit)

    def _poll(self, offsets: list[int], most: int) -> list[bytes]:
        """Renews the reports, and moves `offsets` past the pieces of log that it returns."""
        pieces = [b""] * len(self._workers)

        def ask(worker: Worker) -> Any:
            report, pieces[worker.index] = self._read(worker, offsets[worker.index], most)
            offsets[worker.index] = report["offset"] if report else 0
            return report

        before, self._reports = self._reports, Round(self._workers).each(ask)
        for index, report in enumerate(before if self._results is not None else ()):
            if isinstance(self._reports[index], Error):  # All that it had is here.
                self._reports[index] = report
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
                silent = [
                    r for w, r in zip(self._workers, self._reports, strict=True) if isinstance(r, Error) and not w.gone
                ]
                heard = heard if silent and status_of(self._reports) == "lost" else time.monotonic()
                if time.monotonic() - heard > RECONNECTING or (silent and not isinstance(silent[0], Lost)):
                    silent[0].add_note("The job may well go on. job.wait() tries again.")
                    raise silent[0]
                over = all(map(_is_over, self._reports)) and not (silent and status_of(self._reports) == "lost")
                if over and all(len(piece) < _PIECE for piece in pieces):
                    return
                self._stop_the_rest()
                time.sleep(pause := min(0.5, pause * 1.3))
        except KeyboardInterrupt:
            emit(Noted(f"Job {self._number} goes on. job.cancel() ends it."))
            raise

    def _stop_the_rest(self) -> None:
        """For workers that can't tell each other."""
        if any(isinstance(each, dict) and each["status"] == "failed" and not each["linked"] for each in self._reports):
            Round(self._workers).each(lambda worker: worker.ask("cancel", number=self._number))

    def _wind_up(self) -> str:
        """For a job that worker 0 has led to its end. Returns "cancelled", or why it ended early."""
        limit = time.monotonic() + 5
        while self._renewed() and not all(map(_is_over, self._reports)):
            if time.monotonic() > limit:  # They wait for a leader that never came.
                Round(self._workers[1:]).each(lambda worker: worker.ask("cancel", number=self._number))
            time.sleep(0.1)
        if not isinstance(report := self._reports[0], dict):
            raise report or Missing(f"There is no job {self._number}.")
        if self._results is None:
            self._collect(ignore)
        return "cancelled" if report["status"] == "cancelled" else str(report["reason"])

    def _stranded(self) -> str:
        """The first of the files that worker 0 alone has, and that have no place here."""
        report = self._reports[0] if self._reports else None
        return next(iter(report.get("stranded", ())), "") if isinstance(report, dict) else ""

    def _collect(self, emit: Emit, parting: bool = False) -> None:
        """Fetches all that exists only on the workers, and only then lets them be idle, or `parting`, end."""
        ended = {w: r for w, r in zip(self._workers, self._reports, strict=True) if isinstance(r, dict) and _is_over(r)}
        emit(Stage(f"Fetching job {self._number}'s results"))
        turn = Round(list(ended), emit, awake=True)
        with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
            turn.all(lambda worker: self._fetch(worker, ended[worker], Path(scratch), turn))
            try:
                results = calls.load_results(Path(scratch), max((each["size"] for each in ended.values()), default=0))
            except Exception as error:
                raise Failed(f"Job {self._number}'s result can't be unpickled here: {error!r}") from error
        if max((each["log_size"] for each in ended.values()), default=0) < _PIECE:
            self._read_logs()
        for worker in ended:
            with contextlib.suppress(Lost):
                worker.ask("release", number=self._number)
        self._results = results
        if parting:
            self._salvage(ended, emit)
        else:
            self._remark(list(ended.values()), emit)
        if len(ended) == sum(not worker.gone for worker in self._workers) and not _stranded(ended.values()):
            self._workers[0].record.unfetched(self._number).unlink(missing_ok=True)

    def _salvage(self, ended: dict[Worker, dict[str, Any]], emit: Emit) -> None:
        """What has no place of its own on this machine, before the workers end."""
        for worker, report in ended.items():
            folder = self._own_folder(worker)
            for name in report.get("stranded", ()):
                turn, request = Round([worker], emit), {"do": "get", "path": f"job-{self._number}/{name}"}
                with contextlib.suppress(Missing):  # It was removed since.
                    turn.all(partial(transfers.download, request=request, place=folder / name, turn=turn))
                    emit(Noted(f"Job {self._number}'s {name} was on the worker alone. It is now in {folder}."))

    def _own_folder(self, worker: Worker) -> Path:
        return Path(shipping.for_worker(f"{worker.record.name}-job-{self._number}", worker.index)).absolute()

    def _fetch(self, worker: Worker, report: dict[str, Any], scratch: Path, turn: Round) -> None:
        outputs = _local_outputs(report)
        later = [job for job in worker.ask("list_jobs") if job["number"] > self._number] if outputs else []
        taken = {place: job["number"] for job in later if job.get("fetched") for place in _local_outputs(job).values()}
        for name, place in outputs.items():
            path = Path(shipping.for_worker(place, worker.index))
            if report.get("fetched") and path.exists():  # It may have been worked on since.
                continue
            to = self._own_folder(worker) / name if place in taken and path.exists() else path
            transfers.download(worker, {"do": "get", "path": f"job-{self._number}/{name}"}, to, turn)
            if to != path:
                turn.emit(Noted(f"{path} is from job {taken[place]}, so job {self._number}'s is in {to}."))
        transfers.download(worker, {"do": "fetch", "number": self._number}, scratch, turn)

    def _remark(self, reports: list[dict[str, Any]], emit: Emit) -> None:
        present = {name for each in reports for name in each.get("present", ())}
        missing = [name for name in (reports[0]["outputs"] if reports else ()) if name not in present]
        if missing and status_of(self._reports) == "finished":
            emit(Noted(f"Job {self._number} wrote no {', '.join(missing)} in its working folder.", warning=True))
        if left := sorted({name for each in reports for name in each.get("left", ())}):
            words = f"Job {self._number} also wrote {', '.join(left)}, not among its outputs."
            kept = " Until then, or until you terminate them, idle won't end the workers."
            soon = kept if _stranded(reports) else " Do so before the workers end at idle."
            soon = soon if self._workers[0].record.cloud else ""
            emit(
                Noted(f"{words} cluster.get({f'job-{self._number}/{left[0]}'!r}) fetches it.{soon}", warning=bool(soon))
            )

    def _verdict(self, emit: Emit) -> list[Any]:
        status, known = status_of(self._reports), [each for each in self._reports if isinstance(each, dict)]
        chief = min(
            (each for each in known if each["status"] == status), key=lambda each: each.get("at", 0), default={}
        )
        problems = [problem for each in known for problem in each.get("problems", ())]
        if status == "lost":
            cause = next((each for each in self._reports if isinstance(each, Error)), chief.get("reason", ""))
            raise Lost(f"Job {self._number} is lost. {cause}")
        if chief.get("failure"):
            raise failures.raised(chief["failure"], f"Job {self._number}: rank")
        if status == "stopped" and all(each.get("clean") for each in known):
            emit(Noted(f"Job {self._number} returned, but perhaps before its end. {chief['reason']}", warning=True))
        elif status != "finished":
            words = {"failed": "failed", "cancelled": "was cancelled", "stopped": "did not finish"}[status]
            raise Failed(" ".join(filter(None, [f"Job {self._number} {words}.", chief.get("reason"), *problems])))
        if problems:
            raise Failed(f"{problems[0]} It is still on the worker, which idle won't end: cluster.get fetches it.")
        return self._results or []


def _local_outputs(report: dict[str, Any]) -> dict[str, str]:
    """Of those that it wrote, the places on this machine."""
    written = report.get("present", ())
    return {name: place for name, place in report["outputs"].items() if name in written and not is_s3(place)}


def _stranded(reports: Iterable[dict[str, Any]]) -> bool:
    return any(each.get("stranded") for each in reports)


def _is_over(report: Report) -> bool:
    return not isinstance(report, dict) or report["status"] in ENDED
