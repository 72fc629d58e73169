import re
import shutil
from pathlib import Path

from playwright.sync_api import expect

import dlnb
from tests.support.waiting import until


def terminate(page, name):
    dialog = page.locator(".jp-Dialog")
    page.locator("#jp-main-statusbar .dlnb-billing").click()
    dialog.get_by_role("checkbox", name=re.compile(f"^{name}")).check()
    dialog.get_by_role("button", name="Terminate").click()
    dialog.get_by_role("button", name="Terminate", exact=True).click()


def test_the_status_bar_counts_workers_with_no_kernel_and_terminates_after_a_confirmation(cloud, server, page):
    with page.expect_response("**/dlnb/clusters*"):
        page.goto(f"{server.url}/lab?token={server.token}")
    item, dialog = page.locator("#jp-main-statusbar .dlnb-billing"), page.locator(".jp-Dialog")
    expect(item).to_be_hidden()
    assert cloud.calls == []  # Whoever has launched nothing is not taken to AWS.

    pair = dlnb.workers.ec2("g5.xlarge", 2, name="pair")
    dlnb.workers.ec2("m5.large", name="small")
    extras = 100 * 0.08 / 730 + 0.005  # The disk and the address.
    expect(item).to_have_text(f"3 EC2 workers · ${2 * 1.006 + 0.096 + 3 * extras:.2f}/h")
    assert server.ask("GET", "api/kernels") == []

    item.press("Enter")
    expect(dialog).to_contain_text("2 \N{MULTIPLICATION SIGN} g5.xlarge in us-east-1")
    dialog.get_by_label("pair").check()
    dialog.get_by_role("button", name="Terminate").click()
    expect(dialog).to_contain_text("Terminate 2 EC2 workers?")
    page.keyboard.press("Enter")  # The default keeps them.
    expect(dialog).to_have_count(0)
    assert len(cloud.instances()) == 3

    terminate(page, "pair")
    expect(item).to_have_text("1 EC2 worker · $0.112/h")
    assert [each.instance_type for each in cloud.instances()] == ["m5.large"]
    until(lambda: not pair._record.folder.exists())  # Its security group goes after its instances.

    cloud.refuse = lambda action, form: "RequestExpired"
    terminate(page, "small")
    expect(dialog).to_contain_text("small may still be billing")
    expect(item).to_have_text("1 EC2 worker · $0.112/h (unconfirmed)")
    page.keyboard.press("Enter")
    cloud.refuse = lambda action, form: None
    terminate(page, "small")
    expect(item).to_be_hidden()
    assert not cloud.instances() and not cloud.groups()


def test_a_stopped_worker_shows_its_disks_cost_and_terminate_says_where_its_results_went(
    cloud, server, page, tmp_path, monkeypatch
):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    job = dlnb.workers.ec2("m5.large", name="night").submit(lambda: Path("model").write_text("weights"))
    until(lambda: job.status == "finished")
    shutil.rmtree(dlnb.workers.ec2("m5.large", name="theirs")._record.folder)
    cloud.stop(cloud.instances()[0], "Client.InstanceInitiatedShutdown")

    page.goto(f"{server.url}/lab?token={server.token}")
    item, dialog = page.locator("#jp-main-statusbar .dlnb-billing"), page.locator(".jp-Dialog")
    expect(item).to_have_text("1 EC2 worker · $0.112/h · 1 stopped · $8.00/month")
    item.click()
    expect(dialog).to_contain_text("m5.large in us-east-1 · stopped · its disk: $8.00 a month")
    expect(dialog).to_contain_text("Its keys are not on this machine")
    page.keyboard.press("Escape")

    terminate(page, "theirs")
    expect(dialog).to_contain_text("theirs has no keys on this machine")
    assert cloud.states() == ["stopped", "running"]
    dialog.get_by_role("button", name="Terminate, and lose the results").click()
    expect(item).to_have_text("1 EC2 worker stopped · $8.00/month")

    cloud.refuse = lambda action, form: action == "StartInstances" and "InsufficientInstanceCapacity"
    terminate(page, "night")
    expect(dialog).to_contain_text(re.compile("no capacity.*Nothing is terminated.*night may still be billing", re.S))
    page.keyboard.press("Enter")  # The default keeps it.
    cloud.refuse = lambda action, form: None
    terminate(page, "night")
    expect(dialog).to_contain_text("night is terminated")
    expect(dialog).to_contain_text(str(tmp_path / "project/night-job-1"))
    expect(item).to_be_hidden()
    assert (tmp_path / "project/night-job-1/model").read_text() == "weights" and not cloud.instances()
