"""Implements `put` and `get`, and the download that every fetch of results uses."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from dlnb.core.errors import BadType, BadValue, Error, Missing, WriteFailed
from dlnb.core.events import Noted
from dlnb.workers.protocol import file_stream, no_overwrite
from dlnb.workers.protocol.events import Emit, Moved, Stage
from dlnb.workers.state import job_archive
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker


def path_argument(path: Any, name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"`{name}` is a path; got {path!r}.")
    if not os.fspath(path):
        raise BadValue(f"`{name}` is empty. Write . for the working folder.")
    return str(os.fspath(path))


def put(workers: Sequence[Worker], source: str, target: str | None, emit: Emit) -> None:
    _refuse_s3(source, target)
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 - A link keeps its own name.
    entries = file_stream.list_entries(path)
    if target is None or target.endswith("/") or target in (".", "~"):
        target = f"{target or '.'}/{path.name}"
    emit(Stage(f"Sending {path.name}", file_stream.size_of(entries) * len(workers)))
    parallel = Parallel(workers, emit, awake=True)

    def send(worker: Worker) -> None:
        with worker.connect() as link:
            link.send({"do": "put", "path": target, "into": None if path.is_dir() else path.name})
            file_stream.send(link, entries, lambda count: parallel.emit(Moved(count)))
            if aside := link.answer():
                words = f"{worker.title} had other content in {os.path.normpath(target)}, and no copy of it was fetched"
                parallel.emit(Noted(f"{words}. That is now in {aside} there.", warning=True))

    parallel.all(send)


def get(workers: Sequence[Worker], source: str, target: str | None, emit: Emit, keep: bool = True) -> list[Path]:
    """Copies `source` from each worker that has it. A lost worker doesn't stop the others' transfers.

    Without `keep` the copy is temporary, so the workers go on counting their file as unfetched.
    """
    _refuse_s3(source, target)
    found = Parallel(workers).ask("look", path=source)
    having = {worker: about for worker, about in zip(workers, found, strict=True) if isinstance(about, dict)}
    # Ignore a worker that ended without results, as long as another worker answers.
    failed = {worker: each for worker, each in zip(workers, found, strict=True) if isinstance(each, Error)}
    errors = [each for w, each in failed.items() if len(failed) == len(workers) or not _ended_without_results(w)]
    if errors and not having:
        raise errors[0]
    if not having:
        raise Missing(f"No worker has {source}. Relative paths start in the folder where calls run.")
    first, place = next(iter(having.values())), Path(target or ".").expanduser()
    if target is None or target.endswith("/") or target in (".", "~") or (place.is_dir() and not first["folder"]):
        place /= Path(source).name or first["name"]
    alone = len(having) == 1 and not errors
    places = {each: Path(file_stream.for_worker(str(place), 0 if alone else each.index)) for each in having}
    emit(Stage(f"Fetching {source}", sum(about["size"] for about in having.values())))
    parallel = Parallel(workers, emit, awake=True)

    def fetch(worker: Worker) -> None:
        wanted = places[worker]
        with download(worker, {"do": "get", "path": source}, wanted, parallel, keep=keep) as new:
            places[worker] = no_overwrite.place(new, no_overwrite.numbered(wanted), may_grow=True)
        if places[worker] != wanted:
            words = f"{wanted} holds something else, so {worker.title.lower()}'s {source}"
            parallel.emit(Noted(f"{words} is in {places[worker].absolute()}.", warning=True))

    parallel.all(lambda worker: fetch(worker) if worker in places else None)
    if errors:
        errors[0].add_note(f"What the other workers had is fetched: {', '.join(map(str, places.values()))}")
        raise errors[0]
    return list(places.values())


@contextlib.contextmanager
def download(
    worker: Worker,
    request: dict[str, Any],
    near: Path,
    parallel: Parallel,
    on_answer: Callable[[Any], None] = lambda answer: None,
    keep: bool = True,
) -> Iterator[Path]:
    """Yields the temporary path of what the worker sent. The block must move it, with `no_overwrite`.

    The worker counts the files as fetched only if the block ends without an error.
    """
    with worker.connect() as link:
        link.send(request)
        try:
            with file_stream.staging_path(near) as draft:
                file_stream.unpack(link, draft, lambda count: parallel.emit(Moved(count)), durable=True)
                on_answer(link.answer())
                job_archive.root().mkdir(mode=0o700, parents=True, exist_ok=True)
                with filelock.FileLock(job_archive.root() / ".lock"):  # Two fetches must not pick the same free name.
                    yield draft
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise WriteFailed(f"{near} can't be written: {error}. The worker still has it.") from None
        if keep:
            link.ask("got")


def beside_notebook(worker: Worker, origin: str | None, what: str) -> Path:
    """The path CLUSTER-`what` in the folder of the notebook that started the work, or else in the current one."""
    usable = origin and Path(origin).is_dir() and os.access(origin, os.W_OK)
    name = f"{worker.record.name}-{what}" + (f".worker{worker.index}" if worker.index else "")
    return (Path(origin) if origin and usable else Path.cwd()) / name


def own_folder(worker: Worker, report: dict[str, Any]) -> Path:
    """Makes the job's CLUSTER-job-N folder. No other job shares it, even from a cluster of the same name."""
    entry = job_archive.Entry(worker.record, report["number"], worker.index)
    if (known := entry.read()["folder"]) and Path(known).is_dir():
        return Path(known)
    first = beside_notebook(worker, report.get("origin"), f"job-{report['number']}")
    for folder in itertools.chain([first], (first.with_name(f"{first.name}.{n}") for n in itertools.count(2))):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    entry.update(folder=str(folder))
    return folder


def _ended_without_results(worker: Worker) -> bool:
    return bool(worker.gone and worker.instance and worker.instance.empty)


def _refuse_s3(*paths: str | None) -> None:
    if any(path and file_stream.is_s3(path) for path in paths):
        raise BadValue("put and get move files between here and the workers. For S3, use a job's inputs and outputs.")
