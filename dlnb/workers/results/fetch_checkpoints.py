"""Fetches a detached run's checkpoints, while the job runs and when it has ended.

A checkpoint replaces only the same run's earlier checkpoint. A note in the folder names the job, and the archive
records which files came from it. If the folder holds another checkpoint, the job gets a folder of its own.
"""

from pathlib import Path
from typing import Any

from dlnb.core import files
from dlnb.workers.protocol import no_overwrite
from dlnb.workers.protocol.job_status import CHECKPOINT, MANIFEST
from dlnb.workers.state import job_archive
from dlnb.workers.transport import transfers
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

# dlnb.pipeline.checkpoints reads this note. That package imports torch, which `dlnb terminate` must not need.
_NOTE, _KIND, _VERSION = ".dlnb-job.json", "dlnb checkpoint's job", 1


def fetch(worker: Worker, report: dict[str, Any], parallel: Parallel) -> Path | None:
    """Returns the folder with the latest save, or None if the job has yet to save. The caller has the entry's lock."""
    entry = job_archive.Entry(worker.record, report["number"], worker.index)
    kept, wanted = entry.read(), Path(report["outputs"][CHECKPOINT])
    place, earlier = Path(kept["outputs"].get(CHECKPOINT, wanted)), kept["earlier"].get(CHECKPOINT)
    if earlier is None:  # An older dlnb submitted it, and did not record the checkpoint that it resumed from.
        parts = [path for path in (place / MANIFEST, *place.glob("*.safetensors")) if path.exists()]
        earlier = {path.name: [no_overwrite.stamp_of(path)] for path in parts}
    while True:
        if not _belongs_to_job(place, worker, report, earlier):
            place, earlier = no_overwrite.unused(transfers.own_folder(worker, report) / wanted.name), {}
        unchanged = [name for name in earlier if no_overwrite.is_unchanged(place, name, earlier)]
        have = {name: no_overwrite.stamp_of(place / name) for name in unchanged}
        request, answer = {"do": "get_save", "number": report["number"], "have": have}, dict[str, Any]()
        with transfers.download(worker, request, place, parallel, answer.update) as new:
            if not (new / MANIFEST).exists():
                return None
            # The download took time, in which something else may have been saved there.
            if _belongs_to_job(place, worker, report, earlier) and no_overwrite.can_update(new, place, earlier):
                coming = {name: [no_overwrite.stamp_of(file)] for name, file in no_overwrite.files_in(new).items()}
                both = earlier | {name: [*earlier.get(name, ()), *stamps] for name, stamps in coming.items()}
                entry.update(outputs={CHECKPOINT: str(place)}, earlier={CHECKPOINT: both})  # In case of a kill midway.
                place.mkdir(parents=True, exist_ok=True)
                files.write_document(place / _NOTE, _KIND, _VERSION, {"job": _name_of(worker, report)})
                no_overwrite.update(new, place, earlier, answer["skipped"], last=MANIFEST)
                now = {name: [no_overwrite.stamp_of(place / name)] for name in (*coming, *answer["skipped"])}
                entry.update(earlier={CHECKPOINT: now})
                return place
        place, earlier = no_overwrite.unused(transfers.own_folder(worker, report) / wanted.name), {}


def close(worker: Worker, report: dict[str, Any]) -> None:
    """Clears the folder's note, now that the job's last checkpoint has been fetched."""
    fetched = job_archive.Entry(worker.record, report["number"], worker.index).read()["outputs"].get(CHECKPOINT)
    for place in filter(None, {fetched, report["outputs"].get(CHECKPOINT)}):
        if _awaited(Path(place)) == _name_of(worker, report):
            files.write_document(Path(place, _NOTE), _KIND, _VERSION, {"job": None})


def _belongs_to_job(place: Path, worker: Worker, report: dict[str, Any], earlier: no_overwrite.Stamps) -> bool:
    if not place.exists() or (place.is_dir() and not no_overwrite.files_in(place)):
        return True
    is_known = not (place / MANIFEST).exists() or no_overwrite.is_unchanged(place, MANIFEST, earlier)
    return is_known and _awaited(place) == _name_of(worker, report)


def _awaited(place: Path) -> Any:
    return files.read_document(place / _NOTE, _KIND, _VERSION)["job"] if (place / _NOTE).exists() else None


def _name_of(worker: Worker, report: dict[str, Any]) -> dict[str, Any]:
    return {"cluster": worker.record.name, "id": worker.record.id, "number": report["number"]}
