"""The public functions that launch or find a cluster."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dlnb.core.checks import whole
from dlnb.core.errors import BadValue
from dlnb.machine.cores import usable_cores
from dlnb.workers import view
from dlnb.workers.cluster import Cluster
from dlnb.workers.install.worker_setup import WorkerSetup
from dlnb.workers.launch import any_cluster, find_clusters
from dlnb.workers.state import cluster_record
from dlnb.workers.transport import ssh_command

_IDLE, _MAX_TIME = cluster_record.DefaultLimit("30m"), cluster_record.DefaultLimit("8h")


def local(
    count: int = 1, *, name: str | None = None, requirements: Any = None, env: Mapping[str, Any] | None = None
) -> Cluster:
    """Starts `count` workers on this machine. They behave like remote workers, and cost nothing."""
    __tracebackhide__ = True
    with view.showing() as emit:
        ssh_command.require()
        if (count := whole("count", count)) > (most := max(16, 4 * usable_cores())):
            raise BadValue(f"`count` is {count:,}, and this machine has room for {most} workers at most. Give fewer.")
        name = cluster_record.check_name(f"local-{count}" if name is None else name)
        return any_cluster.on_hosts(name, "local", [""] * count, WorkerSetup.of(requirements, env), emit)


def ssh(
    hosts: str | Sequence[str],
    *,
    name: str | None = None,
    requirements: Any = None,
    env: Mapping[str, Any] | None = None,
) -> Cluster:
    """Starts a worker on each of `hosts`, written as "user@host", "host:port" or a name from ~/.ssh/config."""
    __tracebackhide__ = True
    with view.showing() as emit:
        ssh_command.require("ssh")
        listed = [ssh_command.check(host) for host in (hosts if isinstance(hosts, list | tuple) else [hosts])]
        if not listed:
            raise BadValue("`hosts` is empty. Give at least one, such as user@host.")
        if name is None:
            first = re.sub(r"[^A-Za-z0-9.]+", "-", listed[0].rpartition("@")[2]).strip("-.")[:40]
            name = f"ssh-{first}-{hashlib.sha256(repr(listed).encode()).hexdigest()[:4]}"
        name = cluster_record.check_name(name)
        return any_cluster.on_hosts(name, "ssh", listed, WorkerSetup.of(requirements, env), emit)


def ec2(
    type: str,
    count: int = 1,
    *,
    name: str | None = None,
    spot: bool = False,
    idle: str = _IDLE,
    max_time: str = _MAX_TIME,
    profile: str | None = None,
    region: str | None = None,
    disk: int | str | None = None,
    image: str | None = None,
    subnet: str | None = None,
    private: bool = False,
    allow_from: str | None = None,
    instance_profile: str | None = None,
    requirements: Any = None,
    env: Mapping[str, Any] | None = None,
) -> Cluster:
    """Launches `count` instances of a `type` such as "g5.xlarge", and returns when they are set up.

    Each shuts down after `idle` without work, and at `max_time` in any case. It then terminates, unless it holds
    results and is not `spot`: such a worker stops and keeps its disk until you fetch them. The same call again gives
    the same cluster, and a longer `max_time` extends it. `disk` is in GB, `allow_from` is the address that may connect,
    and `env` is set for all work.
    """
    given = dict(locals())
    __tracebackhide__ = True
    from dlnb.workers.aws import request
    from dlnb.workers.launch import ec2_launch

    with view.showing() as emit:
        return ec2_launch.launch(request.of(given), WorkerSetup.of(requirements, env), emit)


def attach(name: str) -> Cluster:
    """Returns the cluster of that name, with its jobs.

    On EC2, SSH is opened to this machine's current address only. Stopped workers are started for a few minutes, so that
    their results can be fetched.
    """
    __tracebackhide__ = True
    with view.showing() as emit:
        return find_clusters.attach(name, emit, start=True)


def clusters() -> list[Cluster]:
    """Lists all running, stopped or half-launched clusters. On EC2, it asks the default and every used region.

    A stopped worker that is known to hold no results is terminated.
    """
    __tracebackhide__ = True
    return find_clusters.shown()
