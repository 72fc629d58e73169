"""The steps that launch a cluster of any kind, or reuse the cluster that already has its name."""

import contextlib
from collections.abc import Callable, Iterator

import filelock

from dlnb.core.errors import AlreadyExists, Error, Unusable
from dlnb.core.events import Noted
from dlnb.core.units import plural
from dlnb.workers.cluster import Cluster, cluster_of
from dlnb.workers.install import worker_setup
from dlnb.workers.install.worker_setup import WorkerSetup
from dlnb.workers.protocol.events import Emit, Moved, Stage
from dlnb.workers.state import cluster_record
from dlnb.workers.state.cluster_record import ClusterRecord, WorkerRecord
from dlnb.workers.transport.parallel import Parallel


def on_hosts(name: str, provider: str, hosts: list[str], setup: WorkerSetup, emit: Emit) -> Cluster:
    with name_lock(name, emit):
        record = cluster_record.named(name) or ClusterRecord(name, provider, [WorkerRecord(host) for host in hosts])
        if (record.provider, [place.host for place in record.places]) != (provider, hosts):
            raise name_taken(record, "other workers")
        record.save()
        return finish_launch(cluster_of(record), setup, emit)


@contextlib.contextmanager
def name_lock(name: str, emit: Emit) -> Iterator[None]:
    """Locks a cluster's name, so that two kernels that launch it at once get one cluster."""
    cluster_record.root().mkdir(mode=0o700, parents=True, exist_ok=True)
    emit(Stage(f"Looking for {name}"))
    lock = filelock.FileLock(cluster_record.root() / f"{name}.lock")
    while True:
        with contextlib.suppress(filelock.Timeout):
            acquired = lock.acquire(timeout=0.5)
            break
        emit(Moved(0))  # Gives the listener a chance to cancel.
    with acquired:
        yield


def name_taken(record: ClusterRecord, difference: str) -> AlreadyExists:
    return AlreadyExists(f"A cluster named {record.name} is up, with {difference}. Terminate it, or give a `name`.")


def finish_launch(
    cluster: Cluster, setup: WorkerSetup, emit: Emit, start: Callable[[], None] = lambda: None
) -> Cluster:
    """Calls `start` to get the machines, and sets them up. A new cluster that fails is removed completely."""
    record = cluster._record
    reused, cluster._launching = record.ready, True
    try:
        start()
        emit(Stage(f"Setting up {plural(len(cluster), 'worker')}"))
        parallel = Parallel(cluster._workers, emit, awake=True)
        parallel.all(lambda worker: worker_setup.set_up(worker, setup, parallel.emit))
        if cluster._ended or not record.exists_here:
            raise Unusable(f"{record.name} was terminated while it was being launched.")
        record.ready, record.minor, record.pins, cluster._remark = True, worker_setup.MINOR, setup.pins, ""
        record.save()
    except BaseException as error:
        if not reused:
            _undo(cluster, error, emit)
        raise
    finally:
        cluster._launching = False
    if reused:
        emit(Noted(f"{record.name} was up already, and is used again."))
    return cluster


def _undo(cluster: Cluster, cause: BaseException, emit: Emit) -> None:
    cluster._ended = False  # Another thread may have terminated it before everything was created.
    try:
        cluster._terminate(emit, fetch=False)
    except (Error, KeyboardInterrupt) as error:
        words = f"What was launched could not be removed ({str(error) or 'interrupted'})"
        cause.add_note(f"{words}, so it may be billing. `%ec2 terminate {cluster.name}` tries again.")
    else:
        if cluster._record.cloud:
            cause.add_note("Nothing is left running.")
