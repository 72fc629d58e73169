from playwright.sync_api import expect

SETUP = """
%load_ext dlnb
import os, time, numpy as np

class Slow:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        while index == 39 and not os.path.exists("go"):
            time.sleep(0.05)
        time.sleep(0.03)
        return "picture", index % 4 // 3 * 2
"""
NAMES = """%bincount Slow() --names ["$1 to $2", "<img src=x onerror='throw 1'>", "eel"]"""
FORMULA = "from IPython.display import HTML\nHTML('$x$')"


def test_progress_then_a_distribution_that_survives_a_reload_and_fits_a_narrow_window(open_notebook):
    notebook = open_notebook(SETUP, NAMES, "%bincount np.arange(10**5) ** 2 % 50_000", FORMULA)
    notebook.command("notebook:run-all-cells")
    cell = notebook.cell(1)
    expect(cell.locator(".dlnb-status")).to_have_text(["running"])
    expect(cell.get_by_role("progressbar")).to_be_visible()
    expect(cell).to_contain_text("of 40 items")
    (notebook.path.parent / "go").touch()
    expect(notebook.cell(2).locator(".dlnb-status")).to_have_text(["finished"])
    notebook.wait_until_idle()

    notebook.save_and_reload()
    expect(cell.locator(".dlnb-result")).to_contain_text("imbalance 3 to 1")
    expect(cell.locator(".dlnb-result")).to_contain_text("Empty classes: 1 (<img src=x onerror='throw 1'>).")
    expect(cell.locator("tr").last.locator("td")).to_have_text(["2", "eel", "10", "25%", "2"])
    expect(notebook.cell(3).locator("mjx-container")).to_have_count(1)  # So MathJax has had its turn.
    assert "$1 to $2" in cell.locator("table").inner_text() and not cell.locator("mjx-container").count()
    notebook.command("application:toggle-left-area")
    notebook.page.set_viewport_size({"width": 480, "height": 2400})
    for result in (cell.locator(".dlnb-result"), notebook.cell(2).locator(".dlnb-result")):
        assert result.locator("img").evaluate("image => image.naturalWidth") > 500
        assert result.evaluate("view => view.scrollWidth <= view.clientWidth && view.clientHeight < 900")
    assert notebook.errors == []
