"""Submits a call of `fit` that has `on` and `background` to the cluster, as a job."""

import re
import secrets
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadValue
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints import resume_checks, unsaved_training
from dlnb.pipeline.checkpoints.save_load import MANIFEST
from dlnb.pipeline.detached import download, main, pack_arguments
from dlnb.pipeline.detached.detached_run import TITLE, DetachedRun
from dlnb.pipeline.detached.load_result import ResultLoader
from dlnb.pipeline.distributed.driver.pack_stages import refuse_step_hooks
from dlnb.pipeline.rng import generators
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.training.model_lock import lock_weights
from dlnb.pipeline.view import View
from dlnb.workers import view as workers_view
from dlnb.workers.calls import payload
from dlnb.workers.cluster import Cluster
from dlnb.workers.jobs import enqueue
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.events import Emit, Stage
from dlnb.workers.protocol.job_status import CHECKPOINT, ENDED, UNSENT

_SENT_PART = re.compile(r"\w+-\d{12}\.safetensors")  # The names that `UploadingFolder` gives files in S3.


def launch(request: Request, arguments: dict[str, Any], view: View) -> DetachedRun:
    cluster, folder = request.backend_options.cluster, request.folder
    assert cluster is not None
    if not (place := request.bucket or (folder and folder.title)):
        raise BadValue(
            "With `on` and `background` the run is a job that outlives this kernel, so it needs `save`: "
            "a folder here, or s3://bucket/folder."
        )
    refuse_step_hooks(request.train_state.optimizer)
    with ExitStack() as locks:
        lock = lock_weights(request.train_state.weights.values(), locks)
        if folder:
            locks.callback(folder.unlock)
            folder.lock()
        resumes = folder.has_checkpoint() if folder else _is_in_bucket(cluster, place)
        if resumes and not request.resume:
            raise resume_checks.already_exists(place)
        where = folder.path if folder else place
        replaced = unsaved_training.check(request.train_state.model, where) if resumes else []
        with workers_view.showing() as emit, generators.advancing():
            number = _submit(cluster, request, arguments, place, resumes, emit)
            for warning in replaced:
                emit(Noted(warning, warning=True))
        if folder:
            folder.set_pending_job({"cluster": cluster.name, "id": cluster._record.id, "number": number})
        loader = ResultLoader(request, locks.pop_all())
    run = lock.run = DetachedRun.of_job(cluster._job(number), place, view, loader)
    run._record.describe(request.settings, request.val_options.goal)
    return run


def _is_in_bucket(cluster: Cluster, url: str) -> bool:
    from dlnb.workers.jobs import s3

    for job in cluster._workers[0].ask("list_jobs"):
        if job["status"] not in ENDED and url in job["outputs"].values():
            raise download.busy_error(job["number"], job["status"], cluster.name, url)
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
    optimizer = request.train_state.optimizer
    sent = arguments | {"on": None, "background": False, "save": CHECKPOINT, "optimizer": optimizer, "lr": None}
    sent |= {"carried": carry_over.inherit(optimizer, request.seed), "rng_state": generators.capture()}
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        emit(Stage("Packing the model and the data"))
        packer = pack_arguments.pack(sent, Path(scratch))
        names, lines = payload.imports_and_sources(packer.modules, packer.codes)
        detached = enqueue.DetachedSpec(TITLE, file_stream.list_entries(Path(scratch))[1:], names)
        inputs = {UNSENT: place} if resumes else None
        if resumes and (folder := request.folder):  # The user's other files in it stay here.
            inputs = {f"{CHECKPOINT}/{name}": f"{place}/{name}" for name in (MANIFEST, *folder.files())}
        args = place, lines, secrets.token_hex(16)
        job = enqueue.Request(main.run_worker, args, inputs=inputs, outputs={CHECKPOINT: place}, detached=detached)
        return enqueue.submit(workers, cluster._provider, job, emit)
