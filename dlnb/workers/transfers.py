"""`put` and `get`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadType, BadValue, Error, Missing, WriteFailed
from dlnb.workers import shipping
from dlnb.workers.events import Emit, Moved, Stage
from dlnb.workers.rounds import Round
from dlnb.workers.worker import Worker


def text_of(path: Any, name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"`{name}` is a path; got {path!r}.")
    if not os.fspath(path):
        raise BadValue(f"`{name}` is empty. Write . for the working folder.")
    return str(os.fspath(path))


def put(workers: Sequence[Worker], source: str, target: str | None, emit: Emit) -> None:
    _refuse_s3(source, target)
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 - A link keeps its own name.
    entries = shipping.survey(path)
    if target is None or target.endswith("/") or target in (".", "~"):
        target = f"{target or '.'}/{path.name}"
    emit(Stage(f"Sending {path.name}", shipping.size_of(entries) * len(workers)))
    turn = Round(workers, emit, awake=True)

    def send(worker: Worker) -> None:
        with worker.talk() as link:
            link.send({"do": "put", "path": target, "into": None if path.is_dir() else path.name})
            shipping.send(link, entries, lambda count: turn.emit(Moved(count)))
            link.answer()

    turn.all(send)


def get(workers: Sequence[Worker], source: str, target: str | None, emit: Emit) -> list[Path]:
    """From those that have it. A worker that is lost doesn't keep the others' files from coming."""
    _refuse_s3(source, target)
    found = Round(workers).each(lambda worker: worker.ask("look", path=source))
    having = {worker: about for worker, about in zip(workers, found, strict=True) if isinstance(about, dict)}
    errors = [each for each in found if isinstance(each, Error)]
    if not having:
        raise errors[0] if errors else Missing(f"No worker has {source}. Paths begin in the folder where calls run.")
    first, place = next(iter(having.values())), Path(target or ".").expanduser()
    if target is None or target.endswith("/") or target in (".", "~") or (place.is_dir() and not first["folder"]):
        place /= Path(source).name or first["name"]
    alone = len(having) == 1 and not errors
    places = {each: Path(shipping.for_worker(str(place), 0 if alone else each.index)) for each in having}
    emit(Stage(f"Fetching {source}", sum(about["size"] for about in having.values())))
    turn = Round(workers, emit, awake=True)
    turn.all(lambda worker: worker in places and download(worker, {"do": "get", "path": source}, places[worker], turn))
    Round(list(places)).each(lambda worker: worker.ask("got", path=source))
    if errors:
        errors[0].add_note(f"What the other workers had is fetched: {', '.join(map(str, places.values()))}")
        raise errors[0]
    return list(places.values())


def download(worker: Worker, request: dict[str, Any], place: Path, turn: Round) -> bool:
    with worker.talk() as link:
        link.send(request)
        try:
            shipping.receive(link, place, lambda count: turn.emit(Moved(count)), durable=True)
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise WriteFailed(f"{place} can't be written: {error}. The worker still has it.") from None
        link.answer()
    return True


def _refuse_s3(*paths: str | None) -> None:
    if any(path and path.startswith("s3://") for path in paths):
        raise BadValue("put and get move files between here and the workers. For S3, use a job's inputs and outputs.")
