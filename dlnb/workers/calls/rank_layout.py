"""Which ranks run on which worker, and how they find each other."""

import json
from collections.abc import Sequence

from dlnb.workers.transport.worker import Worker

Layout = list[list[dict[str, str]]]  # By worker, then by process: its variables.


def counts(workers: Sequence[Worker], per_gpu: bool) -> list[int]:
    """A worker without a GPU runs one process, so that the same line can be tried on a CPU."""
    return [max(1, len(worker.place.gpus)) if per_gpu else 1 for worker in workers]


def arrange(workers: Sequence[Worker], sizes: Sequence[int], ports: Sequence[Sequence[int]]) -> Layout:
    """`ports` are free ones of each worker: one for each of its processes, and then one for torch."""
    hosts = [f"[{host}]" if ":" in host else host for host in (worker.place.address for worker in workers)]
    peers = [f"{host}:{port}" for host, size, free in zip(hosts, sizes, ports, strict=True) for port in free[:size]]
    common = {"WORLD_SIZE": sum(sizes), "MASTER_ADDR": workers[0].place.address, "MASTER_PORT": ports[0][sizes[0]]}

    def variables(worker: int, local: int) -> dict[str, str]:
        rank = sum(sizes[:worker]) + local
        own = {"RANK": rank, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": sizes[worker], "GROUP_RANK": worker}
        config = json.dumps({"cluster": {"worker": peers}, "task": {"type": "worker", "index": rank}})
        return {name: str(value) for name, value in (common | own).items()} | {"TF_CONFIG": config}

    return [[variables(worker, local) for local in range(size)] for worker, size in enumerate(sizes)]
