"""`fit` with `on` and `background`, in the notebook: sends the call to the cluster as a job."""

import dataclasses
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dlnb.core.errors import AlreadyExists, BadValue
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints import unsaved_training
from dlnb.pipeline.checkpoints.save_load import MANIFEST
from dlnb.pipeline.detached import download, main, pack_arguments
from dlnb.pipeline.detached.detached_run import TITLE, DetachedRun
from dlnb.pipeline.detached.load_result import Homecoming
from dlnb.pipeline.distributed.driver.pack_stages import refuse_additions
from dlnb.pipeline.rng import generators
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.training.model_lock import reserve
from dlnb.pipeline.view import View
from dlnb.workers import view as workers_view
from dlnb.workers.calls import payload
from dlnb.workers.cluster import Cluster
from dlnb.workers.jobs import enqueue
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.events import Emit, Stage
from dlnb.workers.protocol.job_status import CHECKPOINT, ENDED, UNSENT

_SENT_PART = re.compile(r"\w+-\d{12}\.safetensors")  # As the outbox names them.


def launch(request: Request, arguments: dict[str, Any], view: View) -> DetachedRun:
    cluster, folder = request.backend_options.cluster, request.folder
    assert cluster is not None
    if not (place := request.bucket or (folder and folder.title)):
        raise BadValue(
            "With `on` and `background` the run is a job that outlives this kernel, so it needs `save`: "
            "a folder here, or s3://bucket/folder."
        )
    refuse_additions(request.train_state.optimizer)
    with ExitStack() as held:
        reservation = reserve(request.train_state, held)
        if folder:
            held.callback(folder.release)
            folder.claim()
        resumes = folder.has_checkpoint() if folder else _is_in_bucket(cluster, place)
        if resumes and not request.resume:
            raise AlreadyExists(
                f"{place} already holds a checkpoint. Go on from it with `resume=True`, "
                "or choose another folder for `save`."
            )
        replaced = (
            unsaved_training.check(request.train_state.model, folder.path if folder else place) if resumes else []
        )
        with workers_view.showing() as emit, generators.advancing():
            number = _submit(cluster, request, arguments, place, resumes, emit)
            for warning in replaced:
                emit(Noted(warning, warning=True))
        if folder:
            folder.await_job({"cluster": cluster.name, "id": cluster._record.id, "number": number})
        homecoming = Homecoming(request, held.pop_all())
    run = reservation.run = DetachedRun.of_job(cluster._job(number), place, view, homecoming)
    return run


def _is_in_bucket(cluster: Cluster, url: str) -> bool:
    from dlnb.workers.jobs import s3

    for job in cluster._workers[0].ask("list_jobs"):
        if job["status"] not in ENDED and url in job["outputs"].values():
            raise download.in_the_way(job["number"], job["status"], cluster.name, url)
    names = s3.S3Folder(url, cluster._record).names()
    if MANIFEST not in names and (tensors := [name for name in names if _SENT_PART.fullmatch(name)]):
        raise BadValue(
            f"{url} has a checkpoint's tensors, such as {tensors[-1]}, but not its {MANIFEST}, and a save would "
            "replace them. Copy that file back, or choose another `save`."
        )
    return MANIFEST in names


def _submit(
    cluster: Cluster, request: Request, arguments: dict[str, Any], place: str, resumes: bool, emit: Emit
) -> int:
    workers = cluster._ready(emit, pickling=True)
    earlier = carry_over.inherit(request.train_state.optimizer, request.seed)
    sent = arguments | {
        "on": None,
        "background": False,
        "save": CHECKPOINT,
        "optimizer": request.train_state.optimizer,
    }
    sent |= {"lr": None, "carried": dataclasses.replace(earlier), "draws": generators.capture()}
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        emit(Stage("Packing the model and the data"))
        packer = pack_arguments.pack(sent, Path(scratch))
        names, lines = payload.needs(packer.modules, packer.codes)
        led = enqueue.DetachedSpec(TITLE, file_stream.survey(Path(scratch))[1:], names)
        places = {CHECKPOINT: place}
        inputs = {UNSENT: place} if resumes else None
        if resumes and (folder := request.folder):  # The user's other files in it stay here.
            inputs = {f"{CHECKPOINT}/{name}": f"{place}/{name}" for name in (MANIFEST, *folder.files(False))}
        job = enqueue.Request(main.take, (place, lines, main.token()), inputs=inputs, outputs=places, led=led)
        return enqueue.submit(workers, cluster._provider, job, emit)
