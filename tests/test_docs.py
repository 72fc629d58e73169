import inspect
import re
from pathlib import Path

import pytest

import dlnb
from tests.support import kernel as kernels

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
NAMES = """
model, name = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), "mine"
opt = torch.optim.SGD(model.parameters(), 0.1)
loader = train_loader = val_loader = data
x, y = data[0]
"""


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    examples = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
    assert examples
    with kernels.start(tmp_path) as kernel:
        for code in [kernels.SETUP, NAMES, *examples]:
            cell = kernel.run(code)
            assert cell.status == "ok", code + cell.text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    known = [f"/{path.relative_to(ROOT).as_posix()}" + "/" * path.is_dir() for path in source_paths()]
    named = re.findall(r"`([\w/]+(?:\.py|\.ts|\.sh|/))`", (ROOT / page).read_text("utf-8"))
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []


def test_the_architecture_page_lists_every_source_file():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    files = [*(ROOT / "dlnb").rglob("[!_]*.py"), *(ROOT / "labextension/src").rglob("*.ts")]
    assert [path.name for path in files if not re.search(rf"[`/]{path.name}`", text)] == []


def source_paths():
    for folder in ("dlnb", "labextension/src", "tests", "benchmarks", "scripts", "notebooks"):
        yield from [ROOT / folder, (ROOT / folder).parent, *(ROOT / folder).rglob("*")]


def test_every_argument_is_in_the_table():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "gpipe.md").read_text("utf-8"), re.M)
    assert set(inspect.signature(dlnb.fit).parameters) <= set(re.findall(r"`(\w+)`", " ".join(rows)))
