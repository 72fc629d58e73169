"""Fetches results from the workers, and tells the user where they went. `no_overwrite` chooses the paths."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dlnb.core.errors import Error, Lost
from dlnb.core.events import Noted
from dlnb.workers.install import worker_setup
from dlnb.workers.protocol import file_stream, no_overwrite
from dlnb.workers.protocol.events import Emit, Stage, first_few
from dlnb.workers.protocol.file_stream import is_s3
from dlnb.workers.protocol.job_status import CHECKPOINT, ENDED, FILES
from dlnb.workers.provider import Provider
from dlnb.workers.results import fetch_checkpoints
from dlnb.workers.state import job_archive
from dlnb.workers.transport import transfers
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker


def wake(workers: Sequence[Worker], provider: Provider, emit: Emit) -> None:
    """Prepares for a fetch: starts stopped workers, and updates dlnb on those that have another version."""
    if provider.record.exists_here:
        provider.start_stopped(workers, emit)
        worker_setup.renew(workers, emit)


def origin() -> str:
    """The folder to which the results of work that starts now belong."""
    try:
        return str(Path.cwd())
    except FileNotFoundError:  # The current directory has been deleted.
        return ""


def mark_files(worker: Worker, may_have: bool = True) -> None:
    """Remembers whether the worker may have files that calls wrote, for a time when it can't be asked."""
    mark = worker.record.unfetched(f"{FILES}-{worker.index}")
    with contextlib.suppress(FileNotFoundError):  # Another kernel may have terminated the cluster.
        mark.touch(0o600) if may_have else mark.unlink()


def may_have_results(worker: Worker) -> bool:
    if worker.instance and worker.instance.is_shared and not worker.instance.empty:
        return True  # The markers know only of this machine's work.
    return bool(worker.record.marked_jobs()) or worker.record.unfetched(f"{FILES}-{worker.index}").exists()


def review_files(workers: Sequence[Worker]) -> list[dict[str, Any] | Error]:
    """Updates the markers of `mark_files`, and returns each worker's status."""
    answers = Parallel(workers).ask("status")
    for worker, answer in zip(workers, answers, strict=True):
        if isinstance(answer, dict):
            mark_files(worker, FILES in answer["holds"])
    return answers


def review_marks(workers: Sequence[Worker]) -> None:
    """Removes the markers of results that no worker holds any longer."""
    living = [worker for worker in workers if not worker.gone]
    answers = review_files(living)
    record = workers[0].record
    for number in record.marked_jobs():
        kept = all(job_archive.Entry(record, number, worker.index).read()["ended"] for worker in living)
        if kept and all(isinstance(answer, dict) and number not in answer["holds"] for answer in answers):
            record.unfetched(number).unlink(missing_ok=True)


def job(worker: Worker, number: int, report: dict[str, Any] | Error | None, parallel: Parallel, again: bool) -> None:
    """Fetches the local outputs, return values and log of a job that has ended on this worker.

    With `again`, an output that was fetched before and has since been deleted here is fetched once more.
    """
    entry = job_archive.Entry(worker.record, number, worker.index)
    if isinstance(report, Error) and not worker.gone:
        return
    with entry.lock():
        is_new = not entry.read()["ended"]
        if not isinstance(report, dict):
            if is_new:
                entry.update(ended=True, gone=worker.gone if report else "")
            return
        for name, wanted in local_outputs(report, worker).items():
            known = entry.read()["outputs"].get(name)
            if is_new and not report.get("fetched") and (not known or report.get("led")):
                _output(worker, report, name, wanted, parallel)
            elif again and worker.record.exists_here and not Path(known or wanted).exists():
                with contextlib.suppress(*([] if is_new else [Error])):  # The worker may no longer have it.
                    _output(worker, report, name, wanted, parallel)
        if is_new:
            with transfers.download(worker, {"do": "fetch", "number": number}, entry.folder, parallel) as new:
                no_overwrite.update(new, entry.folder, {})
            entry.update(ended=True, report=report)
            if report.get("led"):
                fetch_checkpoints.close(worker, report)
            with contextlib.suppress(Lost):
                worker.ask("release", number=number)


def local_outputs(report: dict[str, Any], worker: Worker) -> dict[str, Path]:
    """Maps each local output that the job wrote on this worker to the path that the user asked for."""
    local = {name: place for name, place in report["outputs"].items() if not is_s3(place)}
    written = [name for name in local if name in report.get("present", ())]
    return {name: Path(file_stream.for_worker(local[name], worker.index)) for name in written}


def _output(worker: Worker, report: dict[str, Any], name: str, wanted: Path, parallel: Parallel) -> None:
    number = report["number"]
    entry = job_archive.Entry(worker.record, number, worker.index)
    if report.get("led") and name == CHECKPOINT:
        place = fetch_checkpoints.fetch(worker, report, parallel)
    else:
        own = partial(transfers.own_folder, worker, report)
        with transfers.download(worker, {"do": "get", "path": f"job-{number}/{name}"}, wanted, parallel) as new:
            earlier = entry.read()["earlier"].get(name, {})
            if _continues_input(new, wanted, earlier):
                backup = no_overwrite.unused(no_overwrite.tagged(own() / name, "before"))
                for each in earlier:
                    (backup / each).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(wanted / each, backup / each)
                no_overwrite.update(new, place := wanted, earlier)
                parallel.emit(Noted(f"{wanted} was also job {number}'s input. What it had then is now in {backup}."))
            else:

                def places() -> Iterator[Path]:
                    yield wanted
                    yield from no_overwrite.numbered(own() / name)

                place = no_overwrite.place(new, places())
    if place:
        entry.update(outputs=entry.read()["outputs"] | {name: str(place)})


def _continues_input(new: Path, place: Path, earlier: no_overwrite.Stamps) -> bool:
    """Whether `place` was the job's input, so that the next job in such a chain expects `new` there."""
    unchanged = bool(earlier) and all(no_overwrite.is_unchanged(place, name, earlier) for name in earlier)
    return unchanged and not no_overwrite.fits(new, place) and no_overwrite.can_update(new, place, earlier)


def locations(worker: Worker, report: dict[str, Any]) -> Iterator[Noted]:
    """Yields notes that say where the job's outputs and other fetched files are."""
    number = report["number"]
    kept = job_archive.Entry(worker.record, number, worker.index).read()
    for name, wanted in local_outputs(report, worker).items():
        if (place := kept["outputs"].get(name)) == str(wanted):
            yield Noted(f"Job {number}'s {name} is in {place}.")
        elif place:
            yield Noted(f"{wanted} holds something else, so job {number}'s {name} is in {place}.", warning=True)
    for name, url in report.get("moved", {}).items():
        yield Noted(f"{report['outputs'][name]} was taken, so job {number}'s {name} is in {url}.", warning=True)
    if kept["rescued"]:
        yield _rescued(number, kept["rescued"], kept["folder"])


def _rescued(number: int, names: list[str], folder: str) -> Noted:
    return Noted(f"Job {number} also wrote {first_few(names)}, which only its worker had. That is now in {folder}.")


def rescue(worker: Worker, emit: Emit) -> None:
    """Fetches all unfetched files in the worker's working folders, before the worker is terminated."""
    found = worker.ask("list_unfetched")
    for report in found["jobs"]:
        if report["status"] in ENDED:
            emit(Stage(f"Fetching job {report['number']}'s other files", report["unfetched"]))
            parallel = Parallel([worker], emit, awake=True)
            parallel.all(partial(_rescue_job, report=report, parallel=parallel))
    if found["size"] is not None:
        emit(Stage(f"Fetching the files that calls wrote on {worker.title.lower()}", found["size"]))
        parallel = Parallel([worker], emit, awake=True)
        parallel.all(partial(_rescue_calls, origin=found["origin"], parallel=parallel))


def _rescue_job(worker: Worker, report: dict[str, Any], parallel: Parallel) -> None:
    number = report["number"]
    entry = job_archive.Entry(worker.record, number, worker.index)
    with entry.lock():
        folder = transfers.own_folder(worker, report)
        with transfers.download(worker, {"do": "get_unfetched", "number": number}, folder, parallel) as new:
            arrived = sorted(new.iterdir())
            names = [no_overwrite.place(each, no_overwrite.numbered(folder / each.name)).name for each in arrived]
            entry.update(rescued=sorted({*entry.read()["rescued"], *names}))
    if names:
        parallel.emit(_rescued(number, names, str(folder)))


def _rescue_calls(worker: Worker, origin: str | None, parallel: Parallel) -> None:
    wanted = transfers.beside_notebook(worker, origin, "files")
    with transfers.download(worker, {"do": "get_unfetched", "number": None}, wanted, parallel) as new:
        if not (names := sorted(os.listdir(new))):  # noqa: PTH208
            return
        folder = no_overwrite.place(new, no_overwrite.numbered(wanted))
        job_archive.add_rescued(worker.record, folder)
    if own := [name for name in names if not name.startswith(".rescue-")]:
        words = f"Calls wrote {first_few(own)}, which only {worker.title.lower()} had"
        parallel.emit(Noted(f"{words}. That is now in {folder}."))
    if own != names:
        words = f"A run's ranks had saved a step by themselves. Their files are now in {folder}"
        parallel.emit(Noted(f"{words}, and `resume` reads them from there."))
