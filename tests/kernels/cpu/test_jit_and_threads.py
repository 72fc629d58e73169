import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dlnb
from dlnb.kernels.cpu import thread_pool
from tests.support.counting import in_new_python, same

pytestmark = pytest.mark.slow

LARGE_CALL = """
import numpy as np, dlnb
values = np.arange(2**21) % 1000
assert (dlnb.bincount(values) == np.bincount(values)).all()
"""


def test_numpy_input_imports_no_torch_and_small_calls_no_numba():
    code = """
    import sys, numpy as np, dlnb
    for count in (100, 100_000):
        values = np.arange(count) % 7
        dlnb.bincount(values), dlnb.bincount(values / 1, values, dim=0), dlnb.confusion_matrix(values, values)
    print("numba" in sys.modules, end=" ")
    dlnb.bincount(np.arange(2**21) % 7)
    print("numba" in sys.modules, "torch" in sys.modules)
    """
    assert in_new_python(code) == "False True False"


def test_many_calls_of_middle_size_compile_in_the_background_and_a_fork_meanwhile_is_safe(tmp_path):
    code = """
    import os, signal, threading, time, numpy as np, dlnb
    values, large = np.arange(100_000) % 7, np.arange(2**21) % 7
    while threading.active_count() == 1:
        assert (dlnb.bincount(values) == np.bincount(values)).all()
    time.sleep(0.1)
    if not os.fork():
        signal.alarm(60)
        os._exit(int((dlnb.bincount(large, large) != np.bincount(large, large)).any()))
    from dlnb.kernels.cpu import jit
    print(os.wait()[1], [key[0] for key, loop in jit._ready.items() if loop])
    assert (dlnb.bincount(values) == np.bincount(values)).all()
    """
    assert in_new_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}) == "0 ['interleaved']"


def test_calls_from_several_threads():
    inputs = [np.random.default_rng(seed).integers(0, 10 ** (seed % 6 + 1), 1_500_000) for seed in range(12)]
    with ThreadPoolExecutor(6) as callers:
        for values, result in zip(inputs * 3, callers.map(dlnb.bincount, inputs * 3), strict=True):
            same(result, np.bincount(values))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_after_the_parent_has_used_its_threads():
    values = torch.randint(300, (4, 2**21))
    dlnb.bincount(values)

    def count(rows):
        torch.set_num_threads(2)
        return dlnb.bincount(rows[0].numpy())

    loader = DataLoader(values, num_workers=2, collate_fn=count, multiprocessing_context="fork", timeout=120)
    for row, result in zip(values, loader, strict=True):
        same(result, np.bincount(row))


@pytest.mark.parametrize("count", [1, 3])
def test_it_follows_torchs_threads(count):
    before, meeting = torch.get_num_threads(), threading.Barrier(count, timeout=60)

    def work(jobs):
        meeting.wait()
        return threading.get_ident(), list(jobs)

    torch.set_num_threads(count)
    try:
        results = thread_pool.run_jobs(work, range(50), most=99)
    finally:
        torch.set_num_threads(before)
    assert len({thread for thread, _ in results}) == len(results) == count
    assert sorted(job for _, jobs in results for job in jobs) == list(range(50))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_without_torch_it_uses_the_cores_that_it_may():
    one_core = "import os, threading; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert in_new_python(f"{one_core}{LARGE_CALL}print(threading.active_count())") == "1"


def test_a_call_while_python_exits():
    assert (
        in_new_python(f"{LARGE_CALL}import atexit; atexit.register(lambda: print(dlnb.bincount(values).sum()))")
        == "2097152"
    )


def test_an_install_where_no_cache_can_be_written(tmp_path):
    shutil.copytree(Path(dlnb.__file__).parent, tmp_path / "dlnb", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "dlnb/kernels/cpu/__pycache__"
    blocked.touch()  # A file in the folder's place stops root too, where permissions would not.
    env = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    report = "from dlnb.kernels.cpu import jit; print(dlnb.__file__, all(jit._ready.values()))"
    assert in_new_python(LARGE_CALL + report, cwd=tmp_path, env=env) == f"{tmp_path}/dlnb/__init__.py True"
    assert list(tmp_path.rglob("*.nbi")) == []


def test_the_cache_is_used_and_a_damaged_one_is_survived(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    report = "from dlnb.kernels.cpu import jit; print([len(loop.stats.cache_hits) for loop in jit._ready.values()])"
    assert [in_new_python(LARGE_CALL + report, env=env) for _ in range(2)] == ["[0]", "[1]"]
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert in_new_python(LARGE_CALL + report, env=env) == "[0]"


def test_without_a_working_numba_it_warns_once_and_counts_with_numpy():
    code = """
    import sys, warnings, numpy as np, dlnb
    from tests.support.counting import expected, expected_matrix, same
    sys.modules["numba"] = None
    values = np.arange(2**20).reshape(-1, 64) % 1000 - 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        same(dlnb.bincount(values, out_of_range="drop"), expected(values))
        same(dlnb.bincount(values, values, size=9, dim=1, out_of_range="drop"), expected(values, values, size=9, dim=1))
        same(dlnb.confusion_matrix(values + 1, values % 7), expected_matrix(values + 1, values % 7))
    print([str(warning.message)[:20] for warning in caught])
    """
    assert in_new_python(code) == "['Numba is not working']"


def test_no_loop_reaches_outside_its_arrays(tmp_path):
    """Under Numba's own checks of every index, with values at the edge of each table."""
    code = """
    import contextlib, numpy as np, dlnb
    from tests.support.counting import expected, same
    rng, calls = np.random.default_rng(0), 0
    for top, order in [(3, np.array), (200, np.array), (50, np.sort), (2**18, np.array)]:
        for edge in [-1, -2**63, 2**63 - 1, 2**32, 255, 256, 257, 272, 2**18, 2**18 + 1]:
            values = order(rng.integers(0, top, 2**19 + 5))
            values[-70:-1] = edge
            same(dlnb.bincount(values, size=top, out_of_range="drop"), expected(values, size=top))
            with contextlib.suppress(dlnb.Error):
                same(dlnb.bincount(values, values * 0 + 2, size=257), expected(values, size=257) * 2)
            with contextlib.suppress(dlnb.Error):
                assert dlnb.confusion_matrix(values, values[::-1], 256).sum() == len(values)
            calls += 1
    print(calls)
    """
    assert in_new_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_BOUNDSCHECK": "1"}) == "40"


def test_an_interrupt_while_numba_is_imported_does_no_harm():
    code = """
    import os, signal, sys, numpy as np, dlnb
    from dlnb.kernels.cpu import jit

    class Interrupter:
        def find_spec(self, name, *_):
            if name == "numba.core.cgutils":
                os.kill(os.getpid(), signal.SIGINT)

    sys.meta_path.insert(0, Interrupter())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    values = np.arange(2**21) % 1000
    try:
        dlnb.bincount(values)
    except KeyboardInterrupt:
        print(dlnb.bincount(values).sum(), all(jit._ready.values()))
    """
    assert in_new_python(code) == "2097152 True"
