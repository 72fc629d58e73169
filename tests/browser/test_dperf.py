import re

from playwright.sync_api import expect

SETUP = "%load_ext dlnb\nimport os, time"
CELL = """%%dperf
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def batches():
    while not os.path.exists("stop"):
        time.sleep(0.03)
        yield torch.ones(2, 4)

for x in batches():
    model(x).sum().backward()
    optimizer.step()
"the last value"
"""


def test_hover_and_zoom_while_it_runs_and_a_result_that_survives_a_reload(open_notebook):
    notebook = open_notebook(SETUP, CELL)
    notebook.command("notebook:run-all-cells")
    cell, mouse = notebook.cell(1), notebook.page.mouse
    expect(cell.locator(".dlnb-finding").first).to_contain_text("data-bound")
    steps, memory = (cell.locator(".dlnb-chart").filter(has_text=title) for title in ("step time", "memory"))

    def drag_and_read():
        """A new finding or chart moves the others, so a drag may miss."""
        box = memory.first.locator(".u-over").bounding_box()
        mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20)
        mouse.down()
        mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 20, steps=4)
        mouse.up()
        return not steps.get_attribute("data-range").startswith("0,")

    assert any(drag_and_read() for _ in range(10))
    zoom, points = steps.get_attribute("data-range"), steps.get_attribute("data-last")
    expect(steps).not_to_have_attribute("data-last", points)
    assert steps.get_attribute("data-range") == zoom == memory.first.get_attribute("data-range")
    memory.first.locator(".u-over").hover()
    expect(memory.first.locator(".dlnb-readout")).to_have_text(re.compile(r"s: [\d.]+ [MG]B"))
    expect(steps.locator(".dlnb-readout")).to_contain_text("data")
    memory.first.locator(".u-over").dblclick()
    expect(steps).to_have_attribute("data-range", re.compile("^0,"))
    expect(cell.locator(".dlnb-status")).to_have_text(["running"])

    (notebook.path.parent / "stop").touch()
    expect(cell.locator(".jp-OutputArea-executeResult")).to_contain_text("the last value")
    notebook.wait_until_idle()
    notebook.save_and_reload()
    result = cell.locator(".dlnb-result")
    expect(result).to_contain_text("data-bound")
    notebook.command("application:toggle-left-area")
    notebook.page.set_viewport_size({"width": 480, "height": 2400})
    expect(result.locator("img")).to_have_js_property("complete", True)
    assert result.evaluate("view => view.scrollWidth <= view.clientWidth") and notebook.errors == []


def test_the_monitor_stays_live_across_cells(open_notebook):
    notebook = open_notebook(SETUP, "%dperf", "time.sleep(1)", "%dperf off")
    for index in range(3):
        notebook.run(index)
    monitor = notebook.cell(1)
    chart = monitor.locator(".dlnb-chart").first
    expect(chart).not_to_have_attribute("data-last", chart.get_attribute("data-last") or "")
    expect(monitor.locator(".dlnb-status")).to_have_text(["running"])
    notebook.run(3)
    expect(monitor.locator(".dlnb-result .dlnb-status")).to_have_text(["stopped"])
    assert notebook.errors == []


PLOTS = """
from IPython.display import clear_output, display
from matplotlib.figure import Figure
import io, IPython

for epoch in range(3):
    Figure(figsize=(1, 1)).savefig(picture := io.BytesIO())
    display(IPython.display.Image(picture.getvalue()))
    print("epoch", epoch)
    clear_output(wait=True)
"""


def test_a_badge_leaves_the_last_plot_and_last_names_the_notebook(open_notebook):
    notebook = open_notebook(SETUP, "%dperf on", PLOTS, "print('plain')", "%dperf off", "%dperf last")
    for index in range(6):
        notebook.run(index)
    for reloaded in (False, True):
        if reloaded:
            notebook.save_and_reload()
        plots = notebook.cell(2).locator(".jp-OutputArea")
        expect(plots.locator(".dlnb-badge")).to_have_count(1)
        expect(plots.locator("img")).to_have_count(1)
        expect(plots).to_contain_text("epoch 2")
        expect(plots).not_to_contain_text("epoch 1")
        expect(notebook.cell(3).locator(".dlnb-badge")).to_have_count(1)
        expect(notebook.cell(5).locator(".dlnb-result")).to_contain_text(re.compile(r"test\.ipynb, \d{4}-\d\d-\d\d"))
    assert notebook.errors == []


TOO_LARGE = """%%dperf
import torch
forgotten = torch.ones(20_000_000)
torch.ones(10**15)"""
TUNED = """%%dperf --tune=10min
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(range(40), collate_fn=lambda _: time.sleep(0.04) or torch.ones(2, 4))
for x in loader:
    model(x).sum().backward()
    optimizer.step()"""


def test_running_out_of_memory_and_tuning_give_lines_to_paste(open_notebook):
    notebook = open_notebook(SETUP, TOO_LARGE, TUNED)
    for index in range(2):
        notebook.run(index)
    finding = notebook.cell(1).locator(".dlnb-result .dlnb-finding").first
    expect(finding).to_contain_text(re.compile("out-of-memory RAM ran out at .* Held by: forgotten 80 MB"))
    expect(finding.locator(".dlnb-code")).to_contain_text("%dperf free")
    notebook.start(2)
    cell = notebook.cell(2)
    expect(cell.locator(".dlnb-status")).to_have_text(["tuning"])
    expect(cell.get_by_role("row").filter(has_text="num_workers=2").first).to_contain_text("as fast", timeout=180_000)
    notebook.command("kernelmenu:interrupt")
    expect(cell.locator(".dlnb-result .dlnb-code")).to_contain_text(
        "loader = torch.utils.data.DataLoader(loader.dataset"
    )
    expect(cell.locator(".dlnb-result")).to_contain_text("Skipped: it was interrupted.")
    assert notebook.errors == []
