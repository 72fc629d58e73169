import pytest

import dlnb
from tests.support import sshd


@pytest.fixture(scope="module")
def pair():
    cluster = dlnb.workers.local(2, name="pair", env={"HF_TOKEN": "hf_secret_value", "MODE": "training"})
    yield cluster
    cluster.terminate(fetch=False)  # What a failed test left unfetched would land in the checkout.


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def machines(needs_sshd, tmp_path_factory):
    with sshd.hosts(tmp_path_factory.mktemp("ssh"), 2) as (found, config), pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLNB_SSH_CONFIG", config)
        yield found
