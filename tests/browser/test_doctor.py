from playwright.sync_api import expect

# All cases take minutes, and tests/app runs them.
TWO_CASES = """%load_ext dlnb
from dlnb.app.self_test import runner
runner.CASES = {name: runner.CASES[name] for name in ("counting", "lstm")}"""


def test_the_self_test_ends_with_a_table_to_paste(open_notebook):
    notebook = open_notebook(TWO_CASES, "%dlnb doctor --gpu")
    notebook.run(0)
    notebook.run(1)
    result = notebook.cell(1).locator(".jp-OutputArea-output").last
    expect(result).to_contain_text("| passed |")
    assert result.inner_text().count("| passed |") == 2 and notebook.errors == []
