"""What a kernel reads from a detached run's journal."""

import pytest

from dlnb.core.errors import BadValue, Failed, Lost
from dlnb.core.events import Ended
from dlnb.pipeline.detached import journal
from dlnb.pipeline.detached.replay import Replay
from dlnb.pipeline.distributed.driver.engine import Leaving
from dlnb.workers.calls.rank_processes import RanksLost


@pytest.mark.parametrize(
    ("written", "raised"),
    [(RanksLost.__name__, Lost), (Leaving.__name__, Lost), ("Gone", Lost), ("BadValue", BadValue), ("OSError", Failed)],
)
def test_a_failed_run_raises_the_class_of_its_error(tmp_path, written, raised):
    writer, replay = journal.Writer(tmp_path / journal.NAME), Replay("runs/first")
    writer.write(journal.Raised(written))
    writer.write(Ended("failed", 1.0, "the cause"))
    writer._file.close()
    replay.read((tmp_path / journal.NAME).read_bytes())
    error = replay.error("Job 1")
    assert type(error) is raised and "the cause" in str(error)
