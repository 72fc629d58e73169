"""A launch from the form runs in a thread, and is undone as one from a line is. No instance boots, so each waits."""

import subprocess
import sys

import pytest

from dlnb.workers.state import cluster_record
from tests.support import kernel as kernels
from tests.support.waiting import until

OPEN = "%load_ext dlnb\n%ec2\nfrom dlnb.workers.widgets import cell\nform = cell._forms['cluster']"


@pytest.fixture
def kernel(cloud, tmp_path):
    cloud.boots = False
    with kernels.start(tmp_path) as started:
        yield started


def launch(kernel, cloud):
    until(lambda: kernel.run("form._is_open and not form._launch.disabled").text == "True")
    kernel.run("form._launch.click()")
    until(cloud.instances)


def trouble(kernel):
    return until(lambda: kernel.run("print(form._trouble.value, end='')").text)


def is_undone(cloud):
    return not (cloud.instances() or cloud.groups() or cluster_record.every())


def test_an_interrupt_or_a_restart_undoes_it(cloud, kernel):
    kernel.run(OPEN)
    launch(kernel, cloud)
    kernel.manager.interrupt_kernel()  # While no cell runs.
    until(lambda: is_undone(cloud))
    assert "The launch was called off. Nothing is left running." in trouble(kernel)

    launch(kernel, cloud)
    cell = kernel.run(
        "import time\nprint('begun')\ntime.sleep(600)",
        lambda cell: cell.text == "begun\n" and kernel.manager.interrupt_kernel(),
    )
    assert "KeyboardInterrupt" in cell.text
    until(lambda: is_undone(cloud))

    launch(kernel, cloud)
    kernel.manager.restart_kernel(now=True)  # The kernel gets no time at all.
    until(lambda: is_undone(cloud))
    assert len(cloud.launches) == 3


def test_the_form_the_panel_the_magic_and_the_command_say_what_may_be_billing(cloud, kernel):
    kernel.run(OPEN)
    cloud.refuse = lambda action, form: action == "TerminateInstances" and "RequestExpired"
    launch(kernel, cloud)
    kernel.manager.interrupt_kernel()
    assert "so it may be billing" in trouble(kernel)

    (record,) = cluster_record.every()
    words = f"{record.name} may still be billing"
    assert words in kernel.run(f"%ec2 terminate {record.name}").text
    done = subprocess.run([sys.executable, "-m", "dlnb", "terminate", record.name], capture_output=True, text=True)
    assert words in done.stderr
    kernel.run(f"%ec2 attach {record.name}\nfrom dlnb.workers.widgets.panel import _panels")
    kernel.run(f"panel = _panels[{record.name!r}]\npanel._sure.click()")
    until(lambda: words in kernel.run("panel._status.value").text)

    cloud.refuse = lambda action, form: (
        (action == "TerminateInstances" or (action == "DescribeInstances" and len(cloud.launches) == 2))
        and "RequestExpired"
    )
    assert "so it may be billing" in kernel.run("%ec2 launch m5.large --name other").text
