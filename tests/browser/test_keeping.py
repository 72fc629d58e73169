"""Views through clear_output, a reload, a save in mid-run and the end of their kernel."""

import re
import shutil

import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.support import lab
from tests.support.kernel import SETUP, WIDGET
from tests.support.waiting import until

TRAIN = "%gpipe model data --loss cross_entropy --stages 2 --chunks 2"
TOOLS = """
import ipywidgets, os, threading
from IPython.display import clear_output, display

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def until_file(name):
    return lambda run, logs: os.path.exists(name) and run.stop()

def report(run, logs):
    if len(run.losses) <= 20:
        print("mine", len(run.losses))
        clear_output(wait=True)

box = ipywidgets.Output()
def boxed(run, logs):
    with box:
        clear_output(wait=True)
        print("boxed", len(run.losses))

def labels():
    for batch in data:
        yield batch
        clear_output()
    open("emptied", "w").close()
    wait_for("counted")

def clear_when_told():
    wait_for("clear")
    clear_output()
    print("cleared")
"""


def start(open_notebook, *cells):
    notebook = open_notebook("%run setup.ipy", *cells)
    (notebook.path.parent / "setup.ipy").write_text(SETUP + TOOLS)
    notebook.page.set_viewport_size({"width": 1100, "height": 2400})
    notebook.run(0)
    return notebook


def touch(notebook, name):
    (notebook.path.parent / name).touch()


def status(cell):
    return cell.locator(".dlnb-status, .dlnb-copy-status").locator("visible=true")


def shown(cell):
    return cell.locator(".jp-OutputArea").first.inner_text().strip()


def test_each_view_comes_back_after_clear_output(open_notebook):
    notebook = start(
        open_notebook,
        "%%dperf\nclear_when_told()\nwait_for('profiled')",
        f"run = {TRAIN} --steps 1000000 --callbacks [report]",
        "print('went on')",
        "run.status",
        f"display(box)\nrun = {TRAIN} --steps 20 --callbacks [boxed]",
        f"inner = ipywidgets.Output()\ndisplay(inner)\nwith inner:\n    run = {TRAIN} --steps 20 --callbacks [report]",
        "spread = %bincount labels()",
        "os.remove('clear')\nthreading.Thread(target=clear_when_told).start()\n"
        "with dlnb.workers.local(1, name='one') as one:\n    one.run(time.sleep, 600)",
        "from dlnb.tpu.view import checking\nwith checking('net', True):  # The view of %%tpu, without Keras.\n"
        "    clear_when_told()\n    raise KeyboardInterrupt",
    )
    cell = notebook.cell(1)
    notebook.start(1)
    expect(cell.locator(".dlnb-chart").first).to_be_visible()
    touch(notebook, "clear")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("cleared")
    expect(cell.locator(".dlnb-chart").first).to_be_visible()
    touch(notebook, "profiled")
    expect(status(cell)).to_have_text(["finished"])
    assert shown(cell).endswith("cleared")

    # A callback clears at each step. Stop must end Run All, and `run` must be this run.
    cell = notebook.cell(2)
    notebook.start(2)
    notebook.start(3)
    expect(cell.locator(".jp-OutputArea")).to_contain_text(re.compile(r"step \d\d+ of.*mine 20", re.S))
    cell.get_by_role("button", name="Stop").click()
    expect(status(cell)).to_have_text(["interrupted"])
    expect(cell).to_contain_text("KeyboardInterrupt")
    notebook.run(4)
    expect(notebook.cell(4).locator(".jp-OutputArea-output")).to_have_text("'interrupted'")
    expect(notebook.cell(3).locator(".jp-OutputArea-output")).to_have_count(0)
    expect(status(cell)).to_have_text(["interrupted"])

    for index, last in [(5, "boxed 20"), (6, "mine 20")]:
        notebook.run(index)
        expect(status(notebook.cell(index))).to_have_text(["finished"])
        expect(notebook.cell(index).locator(".jupyter-widgets.widget-output")).to_contain_text(last)
    expect(notebook.cell(5).locator(".widget-output .dlnb-result")).to_have_count(0)
    expect(notebook.cell(6).locator(".widget-output .dlnb-result img")).to_be_visible()

    notebook.start(7)
    until((notebook.path.parent / "emptied").exists)
    expect(status(notebook.cell(7))).to_have_text(["running"])
    touch(notebook, "counted")
    expect(status(notebook.cell(7))).to_have_text(["finished"])

    cell = notebook.cell(8)
    notebook.start(8)
    cell.scroll_into_view_if_needed()
    expect(cell).to_contain_text("Running on one")
    touch(notebook, "clear")
    expect(cell.locator(".jp-OutputArea")).to_contain_text(re.compile(r"Running on one.*cleared", re.S))
    cell.get_by_role("button", name="Stop").click()
    expect(cell).to_contain_text("KeyboardInterrupt")
    notebook.wait_until_idle()

    notebook.run(9)
    expect(status(notebook.cell(9))).to_have_text(["interrupted"])
    assert notebook.errors == []


def test_a_reload_before_a_save_leaves_each_cell_with_its_own_runs_result(open_notebook):
    background = f"run = {TRAIN} --background --steps steps --callbacks [until_file('end')]"
    notebook = start(open_notebook, "steps = 7", background, "steps = 1000000", "run.wait();", "%bincount data[:2]")
    page, cell = notebook.page, notebook.cell(2)
    for index in (1, 2, 4, 3):
        notebook.run(index)
    expect(cell).to_contain_text("step 7 of 7")
    notebook.save()

    # The file has the earlier run. This one goes on through the reload, with its live charts.
    notebook.run(2)
    notebook.reload()
    expect(cell.locator(".dlnb-chart").first).to_be_visible()
    assert "of 1,000,000" in shown(cell) and "7 of 7" not in shown(cell)

    # Neither an edit nor a new cell is saved, and the run ends while no page is open.
    page.evaluate("""() => {
        const { sharedModel } = jupyterapp.shell.currentWidget.model;
        sharedModel.getCell(5).setSource("%bincount data[:3] # <b>edited</b>");
        sharedModel.addCell({ cell_type: "code", source: "%bincount data[:4]" });
    }""")
    notebook.run(5)
    notebook.run(6)
    address = page.url
    page.goto("about:blank")
    touch(notebook, "end")
    posts = notebook.path.parents[2].glob
    until(lambda: any("gpipe stopped" in path.read_text() for path in posts("jupyter_runtime_dir/*/*.output")))
    page.goto(address)
    expect(status(cell)).to_have_text(["stopped"])
    expect(cell.locator(".dlnb-result img")).to_be_visible()
    expect(notebook.cell(5).locator(".cm-content")).to_have_text("%bincount data[:2]")
    expect(notebook.cell(5).locator(".jp-OutputArea")).to_contain_text(re.compile("<b>edited</b>.*labels 24", re.S))
    expect(notebook.cell(6)).to_contain_text(re.compile(r"%bincount data\[:4\].*labels 32", re.S))

    # What the user has cleared and saved stays away.
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.save()
    with page.expect_response("**/outputs*"):
        notebook.reload()
    notebook.run(6)
    expect(page.locator(".dlnb-result")).to_have_count(1)
    assert notebook.errors == []


def expect_copies(gpipe, panel, form):
    """As each is seen where its widget can't be."""
    expect(gpipe.locator("img")).to_be_visible()
    expect(panel.locator(".jp-OutputArea").get_by_text("%ec2 attach near")).to_be_visible()
    expect(form.get_by_text("Run the cell again to open it")).to_be_visible()
    text = gpipe.inner_text()
    assert re.search(r"step [1-9]\d* of 1,000,000.*loss \d", text, re.S) and "dlnb.last_run()" in text
    assert f"run = {TRAIN} --steps 1000000 --save kept --background --resume" in text
    assert "1 local worker" in panel.inner_text()
    assert not any(re.search("model not found|Loading widget", each.inner_text()) for each in (gpipe, panel, form))


def test_a_notebook_saved_in_mid_run_shows_its_figures_and_how_to_go_on(open_notebook, server, page):
    notebook = start(
        open_notebook,
        f"run = {TRAIN} --steps 1000000 --save kept --background",
        "near = dlnb.workers.local(1, name='near')\n%ec2 attach near --out near",
        "%ec2",
        "near.terminate()",
        "os.kill(os.getpid(), 9)",
    )
    cells = [notebook.cell(index) for index in (1, 2, 3)]
    for index in (1, 2, 3):
        notebook.run(index)
    expect(cells[0].locator(".dlnb-copy img")).to_be_attached()
    expect(page.locator(".dlnb-copy").locator("visible=true")).to_have_count(0)
    notebook.save_and_reload()
    expect(cells[0].locator(".dlnb-chart").first).to_be_visible()
    expect(cells[1].get_by_role("button", name="Terminate", exact=True)).to_be_visible()
    expect(page.locator(".dlnb-copy").locator("visible=true")).to_have_count(0)
    in_mid_run = notebook.path.read_text()
    notebook.run(4)

    notebook.session("shutdown")
    expect(status(cells[0])).to_have_text(["disconnected"])
    expect(page.locator(".dlnb-stop")).to_have_count(0)
    notebook.save()
    assert WIDGET not in notebook.path.read_text()

    notebook.path.write_text(in_mid_run)
    notebook.reload()
    expect(status(cells[0])).to_have_text(["disconnected"])
    expect_copies(*cells)

    page.route("**/extensions/dlnb/**", lambda route: route.abort())  # As if the extension were not installed.
    notebook.reload()
    expect(status(cells[0])).to_have_text([re.compile(r"running at \d\d:\d\d")])
    expect(cells[0]).to_contain_text("model not found")  # Which the copy hides.
    expect_copies(*cells)

    # Without the extension, a view notices by itself that its kernel has died.
    notebook.run(0)
    page.evaluate("() => { jupyterapp.shell.currentWidget.model.sharedModel.getCell(1).source += ' --resume' }")
    notebook.run(1)
    expect(status(cells[0])).to_have_text(["running"])
    notebook.start(5)
    expect(status(cells[0])).to_have_text([re.compile(r"running at \d\d:\d\d")])
    expect(cells[0].get_by_text("dlnb.last_run()")).to_be_visible()

    exported = HTMLExporter(exclude_input=True).from_notebook_node(nbformat.reads(in_mid_run, 4))[0]
    page.goto("about:blank")
    page.set_content(exported)
    expect_copies(*(page.locator(".jp-CodeCell").nth(index) for index in (1, 2, 3)))


def test_the_sample_of_a_notebook_saved_in_mid_run_opens(open_notebook):
    notebook = open_notebook("")
    shutil.copyfile(lab.ROOT / "tests/samples/mid-run-v1.ipynb", notebook.path)
    notebook.reload()
    expect(status(notebook.cell(1))).to_have_text(["disconnected"])
    expect_copies(*(notebook.cell(index) for index in (1, 2, 3)))


def test_views_say_when_their_kernel_dies_or_is_shut_down_from_elsewhere(open_notebook, server):
    plain = "%%dperf --progress plain\nimport time\ntime.sleep(600)"
    notebook = open_notebook("%load_ext dlnb\n%dperf", "import os\nos.kill(os.getpid(), 9)", "%load_ext dlnb", plain)
    notebook.run(0)
    expect(status(notebook.cell(0))).to_have_text(["running"])
    notebook.start(1)
    expect(status(notebook.cell(0))).to_have_text(["disconnected"])
    notebook.page.locator(".jp-Dialog .jp-mod-accept").click()
    notebook.wait_until_idle()

    notebook.run(2)
    notebook.start(3)
    expect(status(notebook.cell(3))).to_have_text(["running"])
    server.end_kernels()
    # The server interrupts first.
    expect(status(notebook.cell(3))).to_have_text([re.compile("disconnected|interrupted")])
    expect(notebook.page.locator(".dlnb-stop")).to_have_count(0)
