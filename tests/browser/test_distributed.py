"""The example notebook, as a user would run it."""

from pathlib import Path

import nbformat
from playwright.sync_api import expect

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "distributed.ipynb"
LOUD = """
model[1].register_forward_hook(lambda *_: print("<b>from a hook</b>"))
run = %gpipe model train --batch-size 128 --loss cross_entropy --stages 2 --engine distributed --steps 99999
"""


def test_the_notebook_trains_on_workers_and_the_view_shows_each_rank(open_notebook):
    cells = [cell.source for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]
    notebook = open_notebook(*cells, LOUD)
    notebook.page.set_viewport_size({"width": 1100, "height": 4000})
    notebook.command("notebook:run-all-cells")
    attached = notebook.cell(2).locator(".dlnb-result")
    expect(attached.locator(".dlnb-status")).to_have_text(["finished"], timeout=120_000)
    expect(attached).to_contain_text("worker 1 cpu")
    expect(notebook.cell(4)).to_contain_text("After 96 steps, held-out accuracy: ", timeout=120_000)
    assert float(notebook.cell(4).locator(".jp-OutputArea").inner_text().split()[-1].rstrip("%")) > 85
    expect(notebook.cell(3).locator(".dlnb-result")).to_contain_text("Resumed after step 36")

    live = notebook.cell(6).locator(".dlnb-live")
    expect(live).to_contain_text("[0] <b>from a hook</b>")
    expect(live.locator("table", has_text="rank").locator("tr")).to_have_count(3)
    expect(live.locator(".dlnb-span").first).to_be_visible()
    notebook.command("notebook:interrupt-kernel")
    expect(notebook.cell(6).locator(".dlnb-result .dlnb-status")).to_have_text(["interrupted"])
    assert notebook.errors == []
