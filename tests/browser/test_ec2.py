from playwright.sync_api import expect

REMOTE = "%%remote cluster\nimport os\nprint('rank', os.environ['RANK'])"
LOGGED_OUT = "import os\ndel os.environ['AWS_ACCESS_KEY_ID'], os.environ['AWS_SECRET_ACCESS_KEY']\n%ec2 --out near"
# The usual types fit whole. A few have such long names that the list scrolls for them.
FITS = """list => {
    const pen = document.createElement("canvas").getContext("2d");
    pen.font = getComputedStyle(list).font;
    const usual = [...list.options].filter(row => /^(g4dn|g5|g6|g6e|p4d|p5|m5)[.]/.test(row.value));
    const fits = list.getBoundingClientRect().right <= list.closest(".jp-OutputArea").getBoundingClientRect().right;
    return fits && usual.length > 20 && usual.every(row => pen.measureText(row.text).width < list.clientWidth);
}"""


def test_launch_run_a_cell_extend_and_terminate_and_then_without_credentials(cloud, open_notebook):
    notebook = open_notebook("%load_ext dlnb\n%ec2", REMOTE, LOGGED_OUT, "near.run(lambda: 'close by')")
    notebook.run(0)
    cell = notebook.cell(0)
    notebook.page.set_viewport_size({"width": 800, "height": 1600})
    expect(cell.locator(".dlnb-types option").first).to_be_visible()
    assert cell.locator(".dlnb-types select").evaluate(FITS)
    cell.get_by_label("Search").fill("g5.x")
    expect(cell.locator(".dlnb-types option")).to_have_count(1)
    expect(cell.locator(".dlnb-types option")).to_contain_text(["A10G"])
    cell.get_by_label("Count").fill("20")
    cell.get_by_label("Count").press("Enter")
    expect(cell).to_contain_text("This needs 80 vCPUs")
    expect(cell.get_by_role("button", name="Launch")).to_be_disabled()
    cell.get_by_label("Count").fill("2")
    cell.get_by_label("Count").press("Enter")
    cell.get_by_label("End after at most").fill("1h")
    expect(cell).to_contain_text("at most, in 1 h $2.04")
    assert not cloud.instances()

    cell.get_by_role("button", name="Launch").click()
    expect(cell.locator(".dlnb-status")).to_have_text(["up"])
    expect(cell).to_contain_text("The same in code:cluster = dlnb.workers.ec2('g5.xlarge', count=2, max_time='1h'")
    notebook.run(1)
    expect(notebook.cell(1)).to_contain_text("[1] rank 1")
    cell.get_by_role("button", name="Extend").click()
    expect(cell).to_contain_text("now ends at")
    cell.get_by_role("button", name="Terminate", exact=True).click()
    assert len(cloud.instances()) == 2
    cell.get_by_role("button", name="Yes, terminate").click()
    expect(cell.locator(".dlnb-status")).to_have_text(["terminated"])
    assert not cloud.instances() and not cloud.groups()

    notebook.run(2)
    cell = notebook.cell(2)
    expect(cell).to_contain_text("aws sso login")
    cell.get_by_role("button", name="Use 2 local workers").click()
    expect(cell).to_contain_text("near = dlnb.workers.local(2)")
    notebook.run(3)
    expect(notebook.cell(3)).to_contain_text("['close by', 'close by']")
    cell.get_by_role("button", name="Terminate", exact=True).click()
    cell.get_by_role("button", name="Yes, terminate").click()
    expect(cell.locator(".dlnb-status")).to_have_text(["terminated"])
    # ipywidgets 7 asks MathJax 2 to typeset each label, and JupyterLab 4 has a later one.
    assert [each for each in notebook.errors if "reading 'Queue'" not in str(each)] == []
