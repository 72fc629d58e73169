from playwright.sync_api import expect

import dlnb


def test_the_status_bar_counts_workers_with_no_kernel_and_terminates_after_a_confirmation(cloud, server, page):
    with page.expect_response("**/dlnb/clusters*"):
        page.goto(f"{server.url}/lab?token={server.token}")
    item, dialog = page.locator("#jp-main-statusbar .dlnb-billing"), page.locator(".jp-Dialog")
    expect(item).to_be_hidden()
    assert cloud.calls == []  # Whoever has launched nothing is not taken to AWS.

    dlnb.workers.ec2("g5.xlarge", 2, name="pair")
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

    def terminate(name):
        item.click()
        dialog.get_by_label(name).check()
        dialog.get_by_role("button", name="Terminate").click()
        dialog.get_by_role("button", name="Terminate", exact=True).click()

    terminate("pair")
    expect(item).to_have_text("1 EC2 worker · $0.112/h")
    assert [each.instance_type for each in cloud.instances()] == ["m5.large"]

    cloud.refuse = lambda action, form: "RequestExpired"
    terminate("small")
    expect(dialog).to_contain_text("small may still be billing")
    expect(item).to_have_text("1 EC2 worker · $0.112/h (unconfirmed)")
    page.keyboard.press("Enter")
    cloud.refuse = lambda action, form: None
    terminate("small")
    expect(item).to_be_hidden()
    assert not cloud.instances() and not cloud.groups()
