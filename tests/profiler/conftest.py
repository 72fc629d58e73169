import time

import pytest

from dlnb.profiler.capture import step_timer


@pytest.fixture
def wait(monkeypatch):
    """Gives functions that take so many seconds, on a clock that otherwise stands still."""
    now = [time.perf_counter()]
    monkeypatch.setattr(step_timer, "perf_counter", lambda: now[0])
    return lambda seconds: lambda *_: now.__setitem__(0, now[0] + seconds)
