"""Chooses threads or processes from `engine` and `on`. The code for processes is imported only if it is needed."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.core.events import Emit, Noted
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, OPTIMIZER_HOOKS, PIPELINING
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Engine, Numerics
from dlnb.pipeline.engines.offloading import OffloadingEngine
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.training.trainer import Trainer

if TYPE_CHECKING:
    from dlnb.pipeline.distributed.driver.backend import ProcessBackend, Replan
    from dlnb.workers.calls.rank_processes import RankProcesses
    from dlnb.workers.cluster import Cluster


@dataclass(frozen=True)
class BackendOptions:
    processes: bool
    cluster: "Cluster | None" = None
    # Only a detached job sets these two. Its ranks have connected already, and worker 0 may be short of memory.
    rank_processes: "RankProcesses | None" = None
    offload_folder: Path | None = None

    @classmethod
    def of(cls, given: SimpleNamespace) -> "BackendOptions":
        engine = one_of("engine", given.engine, ("auto", "threads", "distributed"))
        if engine == "distributed" or given.on is not None:
            PIPELINING.require()
            BLOCK_CALLS.require()
            OPTIMIZER_HOOKS.require()
        if given.on is None:
            return cls(engine == "distributed")
        from dlnb.workers import cluster
        from dlnb.workers.launch import find_clusters
        from dlnb.workers.protocol import events

        if engine == "threads":
            raise BadValue("Threads run in this kernel, and `on` names a cluster. Leave `engine` out.")
        if given.devices is not None:
            raise BadValue("`devices` are this machine's, and `on` takes every GPU of the cluster. Leave one out.")
        if not isinstance(given.on, str | cluster.Cluster):
            raise BadType(
                f"`on` must be a cluster or its name; got a {type(given.on).__name__}. "
                "%ec2, dlnb.workers.ssh and dlnb.workers.local make one."
            )
        return cls(True, find_clusters.attach(given.on, events.ignore) if isinstance(given.on, str) else given.on)

    def open(
        self, plan_options: PlanOptions, metrics: dict[str, Any], emit: Emit, cleanup: ExitStack
    ) -> "ThreadsBackend | ProcessBackend":
        if not self.processes:
            return ThreadsBackend()
        from dlnb.pipeline.distributed.driver.backend import ProcessBackend
        from dlnb.pipeline.distributed.driver.ranks import RankClient
        from dlnb.workers.calls.rank_processes import RankProcesses

        cluster = self.cluster
        processes = self.rank_processes or (cluster._rank_processes(emit) if cluster else RankProcesses.here(emit))
        processes.emit = emit
        cleanup.callback(processes.close)
        return ProcessBackend(RankClient(processes, plan_options, emit), self.cluster, metrics, self.offload_folder)


class ThreadsBackend:
    """Runs the stages in this process. `ProcessBackend` has the same methods."""

    def measured(self, plan_options: PlanOptions) -> PlanOptions:
        return plan_options

    def engine(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics) -> Engine:
        return OffloadingEngine(train_state, choice, numerics)

    def ready(self, trainer: Trainer, batch: Batch, replan: "Replan") -> list[Noted]:
        """Runs just before training, and is the last place that may refuse the call."""
        return []

    def train(self, trainer: Trainer, emit: Emit) -> str:
        return trainer.train(emit)
