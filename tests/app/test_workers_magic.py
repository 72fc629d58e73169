import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import kernel as kernels

COMMAND = Path(sys.executable).with_name("dlnb")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as started:
        started.run("%load_ext dlnb\nimport dlnb, math, os\nboth = dlnb.workers.local(2, name='magic')")
        yield started
        started.run("both.terminate()")


def test_figures_appear_once(kernel):
    cell = kernel.run("%%remote both\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()")
    assert cell.text == "" and sum("image/png" in each for each in cell.displays) == 2
    assert not any("image/png" in each for each in kernel.run("%%remote both\npass").displays)


@pytest.mark.parametrize(
    ("code", "count", "text"),
    [
        ("plt.plot([1]); plt.show(); plt.close()", 1, ""),
        ("for i in range(3):\n    plt.imshow([[i, 0]])\n    plt.show()", 3, ""),
        ("fig, ax = plt.subplots(); fig.show()", 1, ""),
        ("fig, ax = plt.subplots(); display(fig); plt.close(fig)", 1, ""),
        ("from IPython.display import display\ndisplay(plt.subplots()[0], 'text'); plt.close()", 1, "'text'"),
        ("from PIL import Image\ndisplay(Image.new('RGB', (4, 4)))", 1, ""),
        ("%matplotlib inline\nplt.plot([1]); plt.show()", 1, ""),
        ("plt.title(r'$\\nonsense$');", 0, "A figure could not be drawn"),
    ],
)
def test_figures_appear_as_in_a_notebook(kernel, code, count, text):
    cell = kernel.run(f"%%remote both\nimport matplotlib.pyplot as plt\n{code}")
    assert sum("image/png" in each for each in cell.displays) == 2 * count, cell.text
    assert text in cell.text and bool(text) == bool(cell.text), cell.text
    assert not any("image/png" in each for each in kernel.run("%%remote both\npass").displays)


def test_a_figure_appears_while_the_cell_runs_and_in_its_place_among_the_lines(kernel):
    code = """%%remote both
import time, matplotlib.pyplot as plt
if os.environ['RANK'] == '0':
    print('before'); plt.plot([1]); plt.show(); print('after')
    plt.plot([2])
    while True:
        time.sleep(0.1)
"""
    seen = []

    def watch(cell):
        if not seen and any("image/png" in each for each in cell.displays):
            seen.append(cell.text)
        if len(seen) == 1 and "after" in cell.text:
            seen.append(kernel.manager.interrupt_kernel())

    assert kernel.run(code, watch).status == "error"
    assert seen[0] == "[0] before\n"
    assert not any("image/png" in each for each in kernel.run("%%remote both\npass").displays)


def test_a_failed_cell_shows_its_figures(kernel):
    drawn = "plt.plot([1]); plt.show(); plt.plot([2]); 1 / 0"
    cell = kernel.run(f"%%remote both\nimport matplotlib.pyplot as plt\nif os.environ['RANK'] == '0': {drawn}")
    assert sum("image/png" in each for each in cell.displays) == 2 and "ZeroDivisionError" in cell.text


def test_a_cell_sees_definitions_and_what_is_sent_and_keeps_its_own(kernel):
    kernel.run("a, b, kept = 2, 3, 'here'\ndef scaled(x):\n    return x * a\nopen('near.py', 'w').write('C = 100')")
    cell = kernel.run(
        "%%remote both --in a --in b --out total, absent\nimport near\n"
        "kept = int(os.environ['RANK'])\ntotal = scaled(b) + kept + near.C\nmath.floor(total)"
    )
    assert cell.text == "[0] 106\n[1] 107\n" and "No worker has a variable absent" in str(cell.displays)
    assert kernel.run("total, kept").text == "([106, 107], 'here')"
    cell = kernel.run("%%remote both\ndef scaled(x):\n    return 'own'\n!echo shell {kept}")
    assert sorted(cell.text.splitlines()) == ["[0] shell 0", "[1] shell 1"]
    assert kernel.run("%%remote both\nscaled(1)").text == "[0] 'own'\n[1] 'own'\n"


def test_a_cluster_goes_by_its_name_too(kernel):
    kernel.run("%%remote both\nmark = 3")
    assert [kernel.run(f"%%remote {name}\nmark").text for name in ("magic", "'magic'")] == ["[0] 3\n[1] 3\n"] * 2


def test_errors_show_the_users_lines_and_none_of_ours(kernel):
    cell = kernel.run("secret = 1\ndef broken():\n    return 1 / 0")
    cell = kernel.run("%%remote both\npass\nbroken()")
    assert re.search(r"(?s)line 3, in <module>\n +broken\(\).*return 1 / 0.*ZeroDivisionError", cell.text)
    assert "dlnb/" not in cell.text + kernel.run("both.run(broken)").text
    assert "Send it with --in secret" in kernel.run("%%remote both\nsecret").text
    assert "SyntaxError" in kernel.run("%%remote both\n1 +").text


def test_an_interrupt_stops_the_cell_and_keeps_the_variables(kernel):
    def interrupt(cell):
        if cell.text.count("begun") == 2 and not cell.page:
            cell.page = "interrupted"
            kernel.manager.interrupt_kernel()

    cell = kernel.run("%%remote both\nimport time\nsofar = 5\nprint('begun')\ntime.sleep(600)", interrupt)
    assert "KeyboardInterrupt" in cell.text and kernel.run("%%remote both\nsofar").text == "[0] 5\n[1] 5\n"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%remote\n1", "CLUSTER is missing"),
        ("%%remote math\n1", "CLUSTER is a module"),
        ("%%remote both --in mathh\n1", "Did you mean math?"),
        ("%%remote both --out a.b\n1", "--out takes variables' names"),
        ("%remote both", "two percent signs"),
        ("%ec2 g5.xlarge", "Did you mean launch g5.xlarge?"),
        ("%ec2 launch", "TYPE is missing"),
        ("%ec2 launch g5.xlarge --idle 30", "--idle: '30' is not a duration"),
        ("%ec2 launch g5.xlarge", "No AWS credentials were found"),
        ("%ec2 terminate magik", "Did you mean magic?"),
        ("%ec2 extend both 1h", "no time limit"),
    ],
)
def test_a_usage_error_is_a_line_or_two(kernel, code, words):
    text = kernel.run(code).text
    assert text.startswith("UsageError") and words in text and text.count("\n") <= 2


def test_help_and_completion(kernel):
    assert "--max-time TIME" in kernel.run("%ec2?").page and "--per-gpu" in kernel.run("%%remote?").page
    assert kernel.complete("%ec2 term") == ["%ec2 terminate"]
    assert kernel.complete("%ec2 launch g5.xlarge --max") == ["%ec2 launch g5.xlarge --max-time"]
    assert kernel.complete("%%remote both --o") == ["%%remote both --out"]


def test_the_commands_of_the_magic_and_of_the_terminal_share_a_cluster(cloud, tmp_path):
    def dlnb(*words, status=0):
        done = subprocess.run([COMMAND, *words], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    (tmp_path / "train.py").write_text(
        "import os, sys, time\nprint(sys.argv[1:], os.environ['MODE'])\nopen('out', 'w').write('made')\n"
        "time.sleep(float(sys.argv[2]))"
    )
    assert dlnb("launch", "m5.large", "--name", "mine", "--env", "MODE=fast") == "mine\n"
    assert dlnb("submit", "--output", "out=got", "mine", "train.py", "--sleep", "0") == "1\n"
    assert dlnb("wait", "mine") == "['--sleep', '0'] fast\n"
    assert (tmp_path / "got").read_text() == "made"
    assert dlnb("submit", "mine", "train.py", "--sleep", "600") == "2\n"
    assert dlnb("cancel", "mine") == "Job 2 is cancelled.\n" and "'0'] fast" in dlnb("logs", "mine", "1")
    assert re.search("1 +train.py +finished\n2 +train.py +cancelled", dlnb("list", "mine"))
    assert "is not a worker's folder" in dlnb("worker", ".", status=2)
    with kernels.start(tmp_path) as kernel:
        assert re.search(r"mine +up +1 . m5.large in us-east-1 +\$0.112", kernel.run("%load_ext dlnb\n%ec2 list").text)
        assert "now ends at" in str(kernel.run("%ec2 extend mine 90m").displays)
        attached = kernel.run("%ec2 attach mine --out box")
        assert any(kernels.WIDGET in shown for shown in attached.displays) and attached.text == "<cluster mine>"
        assert kernel.run("box").text == "<cluster mine: 1 \xd7 m5.large in us-east-1, up, $0.112 an hour>"
        assert kernel.run("%%remote box --out x\nx = 5").status == "ok" and kernel.run("x").text == "5"
        assert "mine is terminated" in str(kernel.run("%ec2 terminate box").displays)
    assert not cloud.instances() and "no cluster named mine" in dlnb("terminate", "mine", status=2)
