"""Assigns ranks to workers, and builds the environment variables by which the ranks find each other."""

import json
from collections.abc import Sequence

from dlnb.workers.transport.worker import Worker

Layout = list[list[dict[str, str]]]  # Environment variables, by worker and then by local rank.


def counts(workers: Sequence[Worker], per_gpu: bool) -> list[int]:
    """The number of ranks on each worker. A worker without a GPU gets one, so that code can be tried on a CPU."""
    return [max(1, len(worker.place.gpus)) if per_gpu else 1 for worker in workers]


def arrange(workers: Sequence[Worker], sizes: Sequence[int], ports: Sequence[Sequence[int]]) -> Layout:
    """`ports` lists each worker's free ports: one for each rank, for TensorFlow, and then one for torch."""
    hosts = [f"[{host}]" if ":" in host else host for host in (worker.place.address for worker in workers)]
    peers = [f"{host}:{port}" for host, size, free in zip(hosts, sizes, ports, strict=True) for port in free[:size]]
    common = {"WORLD_SIZE": sum(sizes), "MASTER_ADDR": workers[0].place.address, "MASTER_PORT": ports[0][sizes[0]]}

    def variables(worker: int, local: int) -> dict[str, str]:
        rank = sum(sizes[:worker]) + local
        own = {"RANK": rank, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": sizes[worker], "GROUP_RANK": worker}
        config = json.dumps({"cluster": {"worker": peers}, "task": {"type": "worker", "index": rank}})
        return {name: str(value) for name, value in (common | own).items()} | {"TF_CONFIG": config}

    return [[variables(worker, local) for local in range(size)] for worker, size in enumerate(sizes)]
