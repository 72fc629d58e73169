from playwright.sync_api import expect

from tests.support.kernel import SETUP

TRAIN = "run = %gpipe model data --loss cross_entropy --stages 2 --chunks 2 --steps 100000 --val data"


def wait_for_growth(cell):
    chart = cell.locator(".dlnb-chart").first
    for _ in range(2):
        before = chart.get_attribute("data-last")
        # Not through a handle: the chart is a new element once it gains a line.
        expect(chart).not_to_have_attribute("data-last", before)
        assert float(chart.get_attribute("data-last")) > float(before)
    return chart


def test_the_curve_grows_and_the_result_survives_an_interrupt_and_a_reload(open_notebook):
    # The first validation comes late, so it adds a line and a chart to those that are drawn already.
    notebook = open_notebook(SETUP, f"{TRAIN} --val-every 4s", "print('went on')")
    notebook.command("notebook:run-all-cells")
    cell = notebook.cell(1)
    chart = wait_for_growth(cell)
    expect(cell.locator(".dlnb-status")).to_have_text(["running"])
    expect(cell.locator(".dlnb-title")).to_contain_text(["loss", "val accuracy", "learning rate", "idle"])
    expect(cell.locator(".dlnb-span")).to_have_count(8)
    expect(cell.locator(".dlnb-live .dlnb-matrix td")).to_have_count(16)

    # The kernel is busy, so these work in the browser alone.
    chart.locator(".u-over").hover()
    expect(chart.locator(".dlnb-readout")).to_contain_text("training")
    chart.get_by_text("validation", exact=True).click()
    expect(chart.get_by_text("validation", exact=True)).to_have_attribute("aria-pressed", "false")

    notebook.command("notebook:interrupt-kernel")
    expect(cell.locator(".dlnb-result .dlnb-status")).to_have_text(["interrupted"])
    expect(cell).to_contain_text("KeyboardInterrupt")
    notebook.wait_until_idle()
    expect(notebook.cell(2).locator(".jp-OutputArea-output")).to_have_count(0)
    shown = cell.locator(".dlnb-result").inner_text()

    notebook.save_and_reload()
    expect(cell.locator(".dlnb-result")).to_have_text(shown, use_inner_text=True)
    assert cell.locator(".dlnb-result img").evaluate("image => image.naturalWidth") > 500
    assert "widget-view" not in notebook.path.read_text()
    assert notebook.errors == []


def test_a_background_run_stays_live_in_a_narrow_window_and_through_a_flood_of_prints(open_notebook):
    flood = "for i in range(6000): print(i, flush=True)"
    notebook = open_notebook(SETUP, f"{TRAIN} --background", flood, "run.stop();")
    notebook.command("application:toggle-left-area")
    notebook.page.set_viewport_size({"width": 480, "height": 1600})
    for index in range(3):
        notebook.run(index)
    cell = notebook.cell(1)
    cell.scroll_into_view_if_needed()
    wait_for_growth(cell)
    assert cell.locator(".dlnb-live").evaluate("view => view.scrollWidth <= view.clientWidth")
    notebook.run(3)
    expect(cell.locator(".dlnb-result .dlnb-status")).to_have_text(["stopped"])
    assert notebook.errors == []


TRACED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6) for _ in range(3)] + [nn.Linear(6, 4)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.tanh())
        return x

net = Net()
%gpipe net data --loss cross_entropy --schedule interleaved --plan
"""


def test_a_plan_and_then_its_run_with_predictions_beside_measurements(open_notebook):
    flags = "--schedule interleaved --steps 100000 --val data --metrics {'top': lambda out, y: out.max()}"
    notebook = open_notebook(SETUP, TRACED, f"%gpipe net data --loss cross_entropy {flags}")
    notebook.command("notebook:run-all-cells")
    expect(notebook.cell(1).locator(".dlnb-status")).to_have_text(["planned"])
    expect(notebook.cell(1).locator("th")).to_contain_text(["layers", "predicted memory"])
    cell = notebook.cell(2)
    wait_for_growth(cell)
    expect(cell.locator(".dlnb-label")).to_have_text(["stage 1, 3", "stage 2, 4"])
    expect(cell.locator(".dlnb-title")).to_contain_text(["top"])
    expect(cell.locator(".dlnb-bottom")).to_contain_text("The plan predicted")
    notebook.command("notebook:interrupt-kernel")
    expect(cell.locator(".dlnb-result")).to_contain_text("from layers.3")
    assert notebook.errors == []


LARGE = """
import dlnb

with dlnb.on_disk():
    model = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(12)), nn.Linear(256, 4))
model = model.to(data[0][0].dtype)
"""


def test_a_run_that_offloads_shows_its_tiers_and_its_wait_while_it_runs_and_afterwards(open_notebook):
    notebook = open_notebook(SETUP, LARGE, "run = %gpipe model data --loss cross_entropy --memory 5MB --steps 100000")
    notebook.command("notebook:run-all-cells")
    cell = notebook.cell(2)
    wait_for_growth(cell)
    for words in ("The plan offloads", "on disk", "writes per hour", "waiting"):
        expect(cell.locator(".dlnb-live")).to_contain_text(words)
    notebook.command("notebook:interrupt-kernel")
    expect(cell.locator(".dlnb-result .dlnb-status")).to_have_text(["interrupted"])
    expect(cell.locator(".dlnb-result")).to_contain_text("writes per hour")
    assert notebook.errors == []


OWN_LOOP = """%%gpipe model --stages 2 --devices cpu
from tqdm.auto import tqdm

optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in tqdm(data * 100000, desc="my own bar"):
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_view_of_the_users_own_loop_is_live_beside_their_bar(open_notebook):
    notebook = open_notebook(SETUP, OWN_LOOP)
    notebook.command("notebook:run-all-cells")
    cell = notebook.cell(1)
    wait_for_growth(cell)
    for words in ("2 stages", "samples/s", "timeline of step", "memory"):
        expect(cell.locator(".dlnb-live")).to_contain_text(words)
    expect(cell.locator(".jp-OutputArea")).to_contain_text("my own bar")
    notebook.command("notebook:interrupt-kernel")
    expect(cell.locator(".dlnb-result .dlnb-status")).to_have_text(["interrupted"])
    assert notebook.errors == []
