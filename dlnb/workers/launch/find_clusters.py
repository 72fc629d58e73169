"""Finds clusters: by their records, and on EC2 by their tags."""

from dlnb.core.errors import BadType, BadValue, Lost, Missing, suggest
from dlnb.core.events import Noted
from dlnb.workers import view
from dlnb.workers.cluster import Cluster, cluster_of, from_archive
from dlnb.workers.protocol.events import Emit
from dlnb.workers.state import cluster_record


class Clusters(list[Cluster]):
    _doubt = ""  # Why AWS was not asked, if it wasn't.

    def __repr__(self) -> str:
        return view.listing([each._status(ask=False) for each in self], self._doubt)[0]

    def _repr_html_(self) -> str:
        return view.listing([each._status(ask=False) for each in self], self._doubt)[1]


def shown(profile: str | None = None, region: str | None = None) -> Clusters:
    with view.showing() as emit:
        return find(profile, region, emit)


def find(profile: str | None, region: str | None, emit: Emit) -> Clusters:
    from dlnb.workers.aws import inventory

    known = cluster_record.every()
    found = Clusters(cluster_of(record) for record in known if not record.cloud)
    on_ec2, found._doubt = inventory.find_all([record for record in known if record.cloud], profile, region, emit)
    for cluster_found in on_ec2:
        found.append(cluster := cluster_of(cluster_found.record))
        cluster._remark = cluster_found.remark
        cluster._provider.mark_states(cluster._workers, cluster_found.instances)
    return found


def named(name: str, emit: Emit, profile: str | None = None, region: str | None = None) -> Cluster:
    """Finds a cluster by name or id. One without a record on this machine has to be attached before use."""
    if not isinstance(name, str):
        raise BadType(f"A cluster is found by its name; got a {type(name).__name__}.")
    if record := cluster_record.named(name):
        return cluster_of(record)
    every = find(profile, region, emit)
    found = [each for each in every if name in (each.name, each._record.id)]
    if len(found) > 1:
        raise BadValue(f"Several clusters are named {name}. Give an id: {', '.join(c._record.id for c in found)}.")
    if not found:
        others = (
            f" These are up: {', '.join(each.name for each in every)}."
            if every
            else f" {every._doubt or 'None is up in the regions that were asked. `%ec2 list --region all` asks all.'}"
        )
        raise Missing(f"There is no cluster named {name}.{suggest(name, (each.name for each in every)) or others}")
    return found[0]


def attach(name: str, emit: Emit, start: bool = False) -> Cluster:
    """With `start`, stopped workers are started, and a cluster that another machine launched is taken over.

    The first costs money, and the second closes SSH to that machine. So only the user's own `attach` passes it.
    """
    try:
        cluster = named(name, emit)
    except Missing:
        if (kept := from_archive(name)) is None:
            raise
        emit(Noted(f"{name} is terminated. The jobs that were fetched are kept on this machine."))
        return kept
    if start and cluster._record.cloud and cluster._record.places and not cluster._record.exists_here:
        from dlnb.workers.launch import recover

        recover.take_over(cluster, emit)
    if cluster._record.exists_here:
        cluster._remark = ""
        cluster._provider.reconnect(cluster._workers, None, emit)
        if start:
            cluster._provider.start_stopped(cluster._workers, emit)
    # A stopped worker is not gone, so its disk is never removed here.
    if cluster._record.exists_here and cluster._workers and all(worker.gone for worker in cluster._workers):
        why = cluster._workers[0].gone
        cluster._terminate(emit, fetch=False)
        if (kept := from_archive(cluster._record.id)) is None:
            raise Lost(f"{name} has ended. {why}")
        emit(Noted(f"{name} has ended. {why} The jobs that were fetched are kept on this machine."))
        return kept
    return cluster
