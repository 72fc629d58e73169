"""`engine` and `on`: where a run's stages are. Nothing of the processes is imported unless they are asked for."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.core.events import Emit, Noted
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common.devices import Placement
from dlnb.pipeline.common.torch_internals import OPTIMIZER_HOOKS, PIPELINING
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.distributed.protocol import rescue_files
from dlnb.pipeline.engines.base import Engine, Numerics
from dlnb.pipeline.engines.threaded import ThreadsEngine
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
    # These two are a detached job's, whose processes have gathered already, and whose memory is one worker's.
    rank_processes: "RankProcesses | None" = None
    spill: Path | None = None

    @classmethod
    def of(cls, given: SimpleNamespace) -> "BackendOptions":
        engine = one_of("engine", given.engine, ("auto", "threads", "distributed"))
        if engine == "distributed" or given.on is not None:
            PIPELINING.require()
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

    def open(self, plan_options: PlanOptions, emit: Emit, cleanup: ExitStack) -> "ThreadsBackend | ProcessBackend":
        if not self.processes:
            return ThreadsBackend()
        from dlnb.pipeline.distributed.driver.backend import ProcessBackend

        return ProcessBackend(self.cluster, self.rank_processes, self.spill, plan_options, emit, cleanup)


class ThreadsBackend:
    """Runs the stages in this process. `ProcessBackend` has the same methods."""

    fragile = False  # Its stages may be lost, and the run go on.

    def catch_up(self, folder: CheckpointFolder, saved: dict[str, Any]) -> list[Noted]:
        """Brings the checkpoint forward to what the ranks of an earlier run have saved by themselves."""
        return rescue_files.catch_up(None, folder, saved)

    def measured(self, plan_options: PlanOptions) -> PlanOptions:
        return plan_options

    def engine(
        self,
        train_state: TrainState,
        choice: ChosenPlan,
        numerics: Numerics,
        placement: Placement,
        metrics: dict[str, Any],
    ) -> Engine:
        return ThreadsEngine(train_state, choice, numerics, placement)

    def ready(self, trainer: Trainer, batch: Batch, replan: "Replan") -> list[Noted]:
        """The last moment for a refusal."""
        return []

    def train(self, trainer: Trainer, emit: Emit) -> str:
        return trainer.train(emit)
