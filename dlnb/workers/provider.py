"""The operations that differ between kinds of cluster. This base class serves local and SSH workers."""

from collections.abc import Sequence
from contextlib import ExitStack

from dlnb.core.errors import Error, Missing
from dlnb.core.events import Noted
from dlnb.workers.protocol.events import Emit
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.state.instance_list import Instance
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker


class Provider:
    def __init__(self, record: ClusterRecord) -> None:
        self.record = record

    def diagnose(self, worker: Worker) -> bool:
        """Looks into why a worker can't be reached. Returns whether it fixed something, so that a retry may work."""
        return False

    def reconnect(self, workers: Sequence[Worker], allow_from: str | None, emit: Emit) -> None:
        """Restores access for a kernel that attaches, perhaps from another address."""

    def mark_states(self, workers: Sequence[Worker], known: dict[str, Instance] | None = None) -> None:
        """Marks the workers that have stopped or ended. Only EC2 knows that."""

    def extend(self, workers: Sequence[Worker], by: str, emit: Emit) -> None:
        """Moves the deadline by a duration. Only EC2 has a deadline."""

    def set_deadline(self, workers: Sequence[Worker], deadline: float, emit: Emit) -> None:
        """Sets the deadline. Only EC2 has one."""

    def expect_results(self, workers: Sequence[Worker], emit: Emit, *, job: bool = False) -> ExitStack:
        """Call it before work that can leave results, so that EC2 workers stop at their limits and keep their disks.

        Close what it returns, or use it in a `with`, once the job is queued or the call or run has ended. Until then
        no kernel sets the workers back to terminate. For a `job` it says what becomes of results that nobody fetches.
        """
        return ExitStack()

    def results_fetched(self, workers: Sequence[Worker]) -> None:
        """Call it after a fetch. An EC2 worker with no results and no work left terminates at its limits again."""

    def start_stopped(self, workers: Sequence[Worker], emit: Emit) -> None:
        """Call it before a fetch. It starts stopped EC2 workers for a few minutes, in which they run no work."""

    def terminate(self, workers: Sequence[Worker], emit: Emit) -> None:
        for outcome in Parallel([each for each in workers if each.place.code]).ask("dissolve"):
            if isinstance(outcome, Error) and not isinstance(outcome, Missing):
                emit(Noted(f"{outcome} Its jobs and files are left as they are.", warning=True))
