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


def test_a_profile_brings_its_region_and_check_again_finds_a_new_one(cloud, kernel, tmp_path):
    config = tmp_path / "aws-config"
    kernel.run(f"import os\nos.environ['AWS_CONFIG_FILE'] = {str(config)!r}")
    kernel.run(OPEN)
    config.write_text("[profile work]\nregion = eu-west-1\naws_access_key_id = a\naws_secret_access_key = b\n")
    chosen = kernel.run("form._again.click()\nform._profile.value = 'work'\nform._region.value")
    assert chosen.text == "'eu-west-1'"


def test_the_panel_can_end_a_cluster_whose_worker_is_unreachable(cloud, kernel):
    cloud.boots = True
    kernel.run("%load_ext dlnb\n%ec2 launch m5.large --name far\ncluster.run(lambda: open('result', 'w').close())")
    (machine,) = cloud.machines.values()
    machine.power_off()
    kernel.run("from dlnb.workers.widgets.panel import _panels\npanel = _panels['far']\npanel._sure.click()")
    until(lambda: kernel.run("panel._force.layout.display is None").text == "True")
    assert cloud.states() == ["running"]
    kernel.run("panel._force.click()")
    until(lambda: is_undone(cloud))


def test_it_works_on_a_page_that_drops_what_arrives_after_a_cell_has_ended(cloud, kernel):
    """As Colab's does. Each click here is a cell, and the page is made of only what arrives while that runs."""
    cloud.boots, page = True, {}

    def run(code):
        def hear(message):
            content = message["content"]
            if message["msg_type"] in ("comm_open", "comm_msg"):
                page.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
            elif "display_data" in message["msg_type"]:
                page[content["transient"].get("display_id")] = content["data"]

        assert kernel.client.execute_interactive(code, output_hook=hear, timeout=180)["content"]["status"] == "ok"
        return str(page)

    shown = run(f"import sys, types\nsys.modules['google.colab'] = types.ModuleType('google.colab')\n{OPEN}")
    assert "g4dn.xlarge" in shown and "may launch" in shown
    assert 'data-status="up"' in run("form._launch.click()") and len(cloud.instances()) == 1
    run("from dlnb.workers.widgets.panel import _panels\n(panel,) = _panels.values()\npanel._refresh.click()")
    assert 'data-status="terminated"' in run("panel._sure.click()") and is_undone(cloud)
    shown = run(f"{kernels.SETUP}\nslow = %gpipe model data --loss cross_entropy --background --steps 99999")
    assert "To see the progress, run slow." in shown
