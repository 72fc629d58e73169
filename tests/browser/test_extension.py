"""The Lab extension, but for its status bar, which test_billing.py has."""

import json
import re

import nbformat
from playwright.sync_api import expect

from tests.support import lab
from tests.support.kernel import SETUP
from tests.support.waiting import until

TRAIN = "%gpipe model data --loss cross_entropy --stages 2 --chunks 2 --steps 1000000"
# It holds 400 MB, and Python's lock too, until the test makes a file.
BUSY = """import os
held = b"x" * 400_000_000
while not os.path.exists("enough"):
    sum(range(3_000_000))
del held
print("not interrupted")"""
BRIGHT_LABELS = """canvas => {
  const pixels = canvas.getContext("2d").getImageData(0, 0, 45, canvas.height).data;
  return pixels.some((red, at) => at % 4 == 0 && red > 200 && pixels[at + 3] > 50);
}"""
SLOW_LOOP = """def batches():
    for batch in data * 12:
        time.sleep(0.03)
        yield batch

layer = nn.Linear(6, 4)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for x, y in batches():
    layer(x).sum().backward()
    optimizer.step()"""


def from_the_palette(page, words):
    page.keyboard.press("Control+Shift+C")
    page.locator(".lm-CommandPalette-input").fill(words)
    expect(page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text(words)
    page.keyboard.press("Enter")


def megabytes(readout):
    number, prefix = re.match(r"([\d.]+) ([MG])B", readout.inner_text()).groups()
    return float(number) * (1000 if prefix == "G" else 1)


def test_the_side_panel_follows_a_busy_kernel_and_stops_its_background_run(open_notebook):
    notebook = open_notebook(SETUP, f"run = {TRAIN} --background --progress off", BUSY, "run.status")
    page, samples = notebook.page, []
    page.on("request", lambda request: re.search(r"/dlnb/kernels/[^/]+$", request.url) and samples.append(request.url))
    notebook.run(0)
    assert samples == []
    from_the_palette(page, "Show the Kernel's Use and Runs")
    panel = page.locator("#dlnb-side")
    cpu, memory = (panel.locator(".dlnb-chart").filter(has_text=title) for title in ("CPU", "memory"))
    expect(panel.get_by_text("Nothing is running")).to_be_visible()
    expect(memory.locator(".dlnb-readout")).to_contain_text(" of ")
    notebook.run(1)
    expect(panel.locator(".dlnb-run")).to_contain_text(re.compile(r"run 1 \[2\], in the background.* of 1,000,000"))
    before = megabytes(memory.locator(".dlnb-readout"))

    notebook.start(2)
    until(lambda: megabytes(memory.locator(".dlnb-readout")) > before + 350)
    expect(cpu.locator(".dlnb-readout")).to_have_text(re.compile(r"^(0\.[3-9]|[1-9])"))
    panel.get_by_role("button", name="Stop").press("Enter")
    expect(panel.locator(".dlnb-runs")).to_contain_text("A cell is running. Jupyter's interrupt button stops it.")
    expect(panel.locator(".dlnb-run")).to_contain_text(re.compile(r"run 1 \[2\], stopped.*loss"))
    expect(panel.get_by_role("button", name="Stop")).to_have_count(0)
    (notebook.path.parent / "enough").touch()
    expect(panel.get_by_text("Nothing is running")).to_be_visible()
    expect(notebook.cell(2).locator(".jp-OutputArea-output")).to_have_text("not interrupted")
    notebook.run(3)
    expect(notebook.cell(3).locator(".jp-OutputArea-output")).to_have_text("'stopped'")

    # Another notebook's tab has its own charts, and the first has its history still when it comes back.
    until(lambda: int(memory.get_attribute("data-points")) > 8)
    points = int(memory.get_attribute("data-points"))
    notebook.command("notebook:create-new", kernelName="python3")
    until(
        lambda: (
            int(memory.get_attribute("data-points")) < points and megabytes(memory.locator(".dlnb-readout")) < before
        )
    )
    page.locator(".lm-DockPanel-tabBar").get_by_text("test.ipynb").click()
    expect(panel).to_contain_text("test.ipynb")
    assert int(memory.get_attribute("data-points")) > points

    def colours():
        return panel.evaluate("node => ['color', 'backgroundColor'].map(name => getComputedStyle(node)[name])")

    assert colours() == ["rgba(0, 0, 0, 0.87)", "rgb(255, 255, 255)"]
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    until(lambda: colours() == ["rgba(255, 255, 255, 0.87)", "rgb(33, 33, 33)"])
    notebook.command("apputils:change-theme", theme="JupyterLab Light")

    notebook.command("application:toggle-right-area")
    expect(panel).to_be_hidden()
    with page.expect_request("**/dlnb/clusters*"):  # These come every three seconds.
        pass
    taken = len(samples)
    with page.expect_request("**/dlnb/clusters*"):
        pass
    assert len(samples) == taken and notebook.errors == []


def test_stop_on_each_kind_of_view_and_badges_that_are_saved(open_notebook):
    endless = "def labels():\n    while True:\n        time.sleep(0.01)\n        yield data[0]\n%bincount labels()"
    busy = BUSY.replace("del held", 'del held\nwhile not os.path.exists("end"):\n    time.sleep(0.05)')
    # Each torch call of the background run waits for one sum, so long sums would make its last step take minutes.
    busy = busy.replace("3_000_000", "100_000")
    cells = [SETUP, TRAIN, endless, f"run = {TRAIN} --background", "%dperf", busy, SLOW_LOOP, "1 + 1"]
    notebook = open_notebook(*cells)
    notebook.page.set_viewport_size({"width": 1100, "height": 4000})
    notebook.run(0)

    def status(index):
        return notebook.cell(index).locator(".dlnb-result .dlnb-status")

    def stop(index):
        return notebook.cell(index).get_by_role("button", name="Stop")

    notebook.start(1)
    expect(notebook.cell(1).locator(".dlnb-chart").first).to_be_visible()
    expect(notebook.cell(1).locator(".dlnb-live .dlnb-hint")).to_be_hidden()  # The static copy has a hint too.
    stop(1).click()
    expect(status(1)).to_have_text(["interrupted"])
    notebook.wait_until_idle()

    # This view has no widget. Its button is replaced each second, and keeps the focus.
    notebook.start(2)
    stop(2).focus()
    counted = notebook.cell(2).locator(".dlnb-result")
    expect(counted).not_to_have_text(counted.inner_text(), use_inner_text=True)
    expect(stop(2)).to_be_focused()
    notebook.page.keyboard.press("Enter")
    expect(status(2)).to_have_text(["interrupted"])
    notebook.wait_until_idle()

    notebook.run(3)
    notebook.run(4)
    notebook.start(5)
    for index in (3, 4):
        stop(index).click()
        expect(notebook.cell(index).locator(".dlnb-status")).to_have_text(["stopped"])
        expect(stop(index)).to_have_count(0)
    # The pictures need Python's lock a thousand times, so the cell lets go of it. It still runs.
    (notebook.path.parent / "enough").touch()
    for index in (3, 4):
        expect(status(index)).to_have_text(["stopped"])
    (notebook.path.parent / "end").touch()
    expect(notebook.cell(5).locator(".jp-OutputArea-output")).to_have_text("not interrupted")
    expect(notebook.page.locator(".dlnb-stop")).to_have_count(0)

    from_the_palette(notebook.page, "Turn Cell Badges On")
    expect(notebook.page.get_by_text("now gets a badge")).to_be_visible()
    notebook.run(6)
    notebook.run(7)
    notebook.save_and_reload()
    slow, quick = (notebook.cell(index).locator(".dlnb-badge") for index in (6, 7))
    expect(quick).to_have_text(re.compile(r"^[\d.]+ m?s · peak [\d.]+ [MG]B$"))
    expect(slow.locator("summary")).to_have_text(re.compile(r"^[\d.]+ s · peak [\d.]+ [MG]B data-bound$"))
    slow.locator("summary").press("Enter")
    expect(slow.get_by_text("as fast")).to_be_visible()
    assert notebook.errors == []


def test_views_end_well_after_a_reload_and_say_when_their_kernel_has_gone(open_notebook):
    background = f"run = {TRAIN} --background"
    other = "import copy\n" + background.replace("model", "copy.deepcopy(model)") + " --progress plain"
    remote = 'with dlnb.workers.local(1, name="one") as one:\n    one.run(time.sleep, 600)'
    notebook = open_notebook(SETUP, other, TRAIN, remote, background)
    page = notebook.page
    page.set_viewport_size({"width": 1100, "height": 4000})
    status = [notebook.cell(index).locator(".dlnb-status") for index in range(5)]
    notebook.run(0)
    notebook.run(1)
    notebook.start(2)
    expect(status[2]).to_have_text(["running"])
    notebook.save()
    notebook.reload()
    moving = notebook.cell(1).locator(".dlnb-result")
    expect(moving).not_to_have_text(moving.inner_text(), use_inner_text=True)
    notebook.command("dlnb:stop-runs")
    expect(status[1]).to_have_text(["stopped"])
    expect(status[2]).to_have_text(["interrupted"])
    notebook.wait_until_idle()

    notebook.start(3)
    expect(notebook.cell(3)).to_contain_text("Running on one")
    notebook.cell(3).get_by_role("button", name="Stop").click()
    expect(notebook.cell(3)).to_contain_text("KeyboardInterrupt")

    notebook.run(4)
    expect(status[4]).to_have_text(["running"])
    expect(chart := notebook.cell(4).locator("canvas").first).to_be_visible()
    try:
        for theme, labels_are_bright in [("Dark", True), ("Light", False)]:
            notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            until(lambda bright=labels_are_bright: chart.evaluate(BRIGHT_LABELS) == bright)
    finally:
        notebook.command("apputils:change-theme", theme="JupyterLab Light")
    notebook.session("restartKernel")
    expect(status[4]).to_have_text(["disconnected"])
    expect(page.locator(".dlnb-stop")).to_have_count(0)


def test_a_card_opens_a_copy_and_a_setting_hides_the_cards(server, page):
    (folder := server.folder / "cards").mkdir()
    (folder / "tour.ipynb").write_text("mine")
    page.goto(f"{server.url}/lab/workspaces/cards/tree/cards?token={server.token}")
    cards = page.locator(".jp-LauncherCard[data-category='dlnb examples']")
    expect(cards).to_have_count(len(list((lab.ROOT / "notebooks").glob("*.ipynb"))))
    expect(page.locator(".jp-Launcher-cwd")).to_contain_text("cards")
    cards.filter(has_text="Tour").press("Enter")
    expect(page.locator(".jp-NotebookPanel h1")).to_contain_text("A tour of dlnb")
    copy, original = (nbformat.read(path, 4) for path in (folder / "tour-1.ipynb", lab.ROOT / "notebooks/tour.ipynb"))
    assert copy.cells == original.cells and (folder / "tour.ipynb").read_text() == "mine"
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus === 'idle'")
    from_the_palette(page, "Open Example: Count labels")
    page.wait_for_function("jupyterapp.shell.currentWidget.context?.path === 'cards/bincount.ipynb'")

    page.evaluate("() => { jupyterapp.commands.execute('settingeditor:open', {query: 'dlnb'}) }")
    page.locator(".jp-PluginList-entry[data-id='dlnb:plugin']").click()
    page.get_by_label("Show the example notebooks in the launcher").uncheck()
    stored = server.home / "jupyter_config_dir/lab/user-settings/dlnb/plugin.jupyterlab-settings"
    until(lambda: stored.exists() and '"launcherCards": false' in stored.read_text())
    page.evaluate("() => { jupyterapp.commands.execute('launcher:create') }")
    expect(page.locator(".jp-LauncherCard:visible").first).to_be_visible()
    expect(cards).to_have_count(0)
    stored.write_text(json.dumps({}))


def test_notebook_7_has_the_panel_with_gpus_and_stop(driver, python, page, tmp_path):
    driver("two")
    with lab.server(tmp_path, python, program="notebook") as server:
        notebook = lab.Notebook(page, server, server.folder / "seven" / "test.ipynb", [SETUP, TRAIN])
        notebook.command("notebook:run-all-cells")
        notebook.command("dlnb:panel")
        panel = page.locator("#dlnb-side")
        expect(panel.locator(".dlnb-chart .dlnb-title")).to_have_text(["CPU", "memory", "GPU use", "GPU memory"])
        expect(panel.locator(".dlnb-readout").nth(2)).to_have_text("mean 95%")
        expect(panel.locator(".dlnb-readout").nth(3)).to_have_text("mean 1.5 GB of 40 GB")
        expect(notebook.cell(1).locator(".dlnb-chart").first).to_be_visible()
        notebook.cell(1).get_by_role("button", name="Stop").click()
        expect(notebook.cell(1).locator(".dlnb-result .dlnb-status")).to_have_text(["interrupted"])
        # Notebook 7.7 throws this one as it starts, also with our extension disabled.
        assert [error for error in notebook.errors if "reading 'schema'" not in error.message] == []
