import multiprocessing
import os
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from dlnb.profiler.tuning.fresh_processes import FreshProcesses

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


class Copies:
    """Answers with its process's id, or sleeps or ends if its settings say so."""

    def __init__(self):
        self.replay = self

    @contextmanager
    def changed(self, settings):
        self.settings = settings
        yield

    def warm_up(self, every_shape):
        pass

    def seconds(self, turn, settings, number):
        time.sleep(settings.get("sleep", 0))
        return os._exit(1) if settings.get("crash") else os.getpid()


@pytest.fixture
def fresh():
    before = set(multiprocessing.active_children())
    yield FreshProcesses(Copies)
    for child in set(multiprocessing.active_children()) - before:
        child.kill()
        child.join()


def test_each_combination_has_a_process_of_its_own_which_ends_with_its_contest(fresh):
    seen, until = [], time.monotonic() + 120
    for threads in (1, 2):
        with fresh.pair({"threads": threads}, until) as pair:
            seen.append([int(each.seconds(None, until, 0)) for each in pair])
        assert [psutil.pid_exists(each) for each in seen[-1]] == [True, False]
    assert seen[0][0] == seen[1][0] and len({os.getpid(), *seen[0], *seen[1]}) == 4


@pytest.mark.parametrize(("settings", "wait", "error"), [({"sleep": 600}, 0.1, OSError), ({"crash": 1}, 120, EOFError)])
def test_a_process_that_hangs_or_ends_does_not_hold_up_the_search(fresh, settings, wait, error):
    with fresh.pair(settings, time.monotonic() + 120) as (_, changed), pytest.raises(error):
        changed.seconds(None, time.monotonic() + wait, 0)
