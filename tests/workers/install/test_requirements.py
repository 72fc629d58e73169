from importlib.metadata import version

import pytest

import dlnb
from dlnb.workers.install import requirements

TEXT = """# for training
timm==1.0.3   # images

einops[all] >= 0.7 ; \\
   python_version > "3"
-r more/extra.txt
numpy @ file:///croot/numpy_1700/work
torch==2.6.0+cu124
-e git+https://example.invalid/x.git#egg=x
"""
LINES = ["timm==1.0.3", 'einops[all] >= 0.7 ; python_version > "3"', "rich", "numpy", "torch==2.6.0"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_as_people_save_it(here, encoding, ending):
    (here / "more").mkdir()
    (here / "more/extra.txt").write_text("rich\n-r ../requirements.txt")
    (here / "requirements.txt").write_text(TEXT, encoding, newline=ending)
    assert requirements.read("requirements.txt") == [*LINES, "git+https://example.invalid/x.git#egg=x"]


def test_a_text_may_list_several():
    assert requirements.read("a>=1,<2, b[x,y],c") == ["a>=1,<2", "b[x,y]", "c"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["-e ."], "can't see this machine's files"),
        (["dist/x-1-py3-none-any.whl"], "can't see this machine's files"),
        (["torch=2.1"], "timm==1.0.3"),
        (["--bad https://me:password@example.invalid"], r"://\*\*\*@"),
        ({"torch": "2"}, "a list of strings"),
    ],
)
def test_refusals(given, words):
    with pytest.raises(dlnb.Error, match=words):
        requirements.read(given)


def test_the_notebooks_versions_count_unless_the_user_chooses_another():
    pins = requirements.of_notebook()
    assert pins["torch"] == version("torch").partition("+")[0]
    assert requirements.resolve(["Pytest", "torch>=2"], pins) == (pins | {"pytest": version("pytest")}, [])
    settled, lines = requirements.resolve(["torch==1.0"], pins)
    assert pins.keys() - settled.keys() >= {"torch", "sympy"} and {"torch==1.0", "sympy"} <= set(lines)
