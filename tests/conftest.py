import gc
import os
import random
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import installs, sshd

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & ignores it, and tests wait for interrupts.

gc.set_threshold(50_000)  # The frameworks' objects make each collection slow.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which torch may do at any time.

# Neither JAX nor TensorFlow may look for a cloud's metadata address.
os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}

# Nor may boto3 or a worker, and no test has the user's AWS login. A test that needs AWS points these at a fake.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "DLNB_SHUTDOWN": "true"}
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "DLNB_METADATA_URL", "DLNB_ADDRESS_URL"], "http://127.0.0.1:1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=15)
settings.load_profile("seeded")


# A test that uses one of these starts other processes, or builds a wheel.
SLOW_FIXTURES = {"browser", "cluster", "driver", "kernel", "needs_sshd", "processes", "release", "warm_ranks"}


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_collectstart():
    seed_everything()  # Layers in a test's parameters get their weights when its file is imported.


def parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def has_an_extra_layout(item):
    from tests.support.plain import FEW_LAYOUTS, LAYOUTS

    layout = parameters(item).get("layout")
    return layout in LAYOUTS and layout not in FEW_LAYOUTS


def is_in_processes(item):
    return parameters(item).get("engine") == "distributed"


def is_left_out(item):
    takes_all = item.get_closest_marker("all_layouts") or os.environ.get("ALL_LAYOUTS")
    return is_in_processes(item) and has_an_extra_layout(item) and not takes_all


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses by the marks.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_left_out(item)]
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or is_in_processes(item) or has_an_extra_layout(item):
            item.add_marker("slow")
    # The longest files go first, so that the workers end together.
    longest = ("test_notebooks.py", "test_packaging.py", "test_any_model.py", "test_launches.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLNB_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        yield


@pytest.fixture(scope="session")
def needs_sshd():
    if not sshd.program():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("sshd is not installed. On Debian: apt-get install openssh-server")


@pytest.fixture(scope="session")
def running_cloud(needs_sshd, tmp_path_factory):
    from tests.support import cloud

    with cloud.serving(tmp_path_factory.mktemp("cloud")) as serving:
        yield serving


@pytest.fixture
def cloud(running_cloud, monkeypatch, tmp_path):
    """An empty AWS account, which dlnb uses here and in every process that the test starts."""
    for name, value in (running_cloud.env | {"DLNB_HOME": str(tmp_path / "state folder")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield running_cloud
    running_cloud.reset()


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).parent / "support" / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(driver_library, monkeypatch):
    """Chooses the machine that new processes find through NVML."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_library))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return lambda case: monkeypatch.setenv("NVML_CASE", case)


@pytest.fixture(scope="session")
def release(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    return installs.release(base if worker_id == "master" else base.parent)


@pytest.fixture(scope="session")
def warm_ranks():
    from tests.support.ranks import WarmRanks

    lender = WarmRanks()
    yield lender
    lender.end()


@pytest.fixture
def processes(warm_ranks, monkeypatch):
    """`fit` of tests.support.plain uses the distributed engine, with ranks that have imported torch already."""
    from tests.support import plain

    monkeypatch.setattr("dlnb.workers.calls.rank_processes.RankProcesses.here", warm_ranks.lend)
    monkeypatch.setitem(plain.DEFAULTS, "engine", "distributed")


@pytest.fixture(params=["threads", "distributed"])
def engine(request):
    if request.param == "distributed":
        request.getfixturevalue("processes")
    return request.param


@pytest.fixture(autouse=True)
def nothing_outlives_a_test():
    seed_everything()
    threads = torch.get_num_threads()
    yield
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("dlnb")] == []
    assert torch.get_num_threads() == threads
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
