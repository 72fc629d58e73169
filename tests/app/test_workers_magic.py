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


def pictures_of(cell, kind="image/png"):
    return sum(kind in each for each in cell.displays)


def test_figures_appear_once(kernel):
    cell = kernel.run("%%remote both\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()")
    assert sorted(cell.text.split()) == ["[0]", "[1]"] and pictures_of(cell) == 2
    assert pictures_of(kernel.run("%%remote both\npass")) == 0


@pytest.mark.parametrize(
    ("code", "count", "text"),
    [
        ("plt.plot([1]); plt.show(); plt.close()", 1, ""),
        ("for i in range(3):\n    plt.imshow([[i, 0]])\n    plt.show()", 3, ""),
        ("fig, ax = plt.subplots(); fig.show()", 1, ""),
        ("fig, ax = plt.subplots(); display(fig); plt.close(fig)", 1, ""),
        ("from IPython.display import display\ndisplay(plt.subplots()[0], 'text'); plt.close()", 1, "'text'"),
        ("from PIL import Image\ndisplay(Image.new('RGB', (4, 4)))", 1, ""),
        ("from PIL import Image\nImage.new('RGB', (4, 4))", 1, ""),
        ("plt.figure();", 0, ""),
        ("plt.title('größe') ;  # quiet\n# the end", 1, ""),
        ("6 * 7  # loud;", 0, "42"),
        ("import matplotlib; matplotlib.use('agg')\n%matplotlib inline\nplt.plot([1]); plt.show()", 1, ""),
        ("plt.title(r'$\\nonsense$');", 0, "A figure could not be drawn"),
    ],
)
def test_figures_appear_as_in_a_notebook(kernel, code, count, text):
    cell = kernel.run(f"%%remote both\nimport matplotlib.pyplot as plt\n{code}")
    assert pictures_of(cell) == 2 * count, cell.text
    assert text in cell.text and bool(text) == bool(re.sub(r"\[\d\]\n", "", cell.text)), cell.text
    assert pictures_of(kernel.run("%%remote both\npass")) == 0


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
        if not seen and pictures_of(cell):
            seen.append(cell.text)
        if len(seen) == 1 and "after" in cell.text:
            seen.append(kernel.manager.interrupt_kernel())

    assert kernel.run(code, watch).status == "error"
    assert seen[0] == "[0] before\n[0]\n"
    assert pictures_of(kernel.run("%%remote both\npass")) == 0


def test_a_failed_cell_shows_all_its_figures(kernel):
    drawn = "plt.plot([1]); plt.show(); plt.plot([2]); 1 / 0"
    cell = kernel.run(f"%%remote both\nimport matplotlib.pyplot as plt\nif os.environ['RANK'] == '0': {drawn}")
    assert pictures_of(cell) == 2 and "ZeroDivisionError" in cell.text
    assert pictures_of(kernel.run("%%remote both\npass")) == 0


@pytest.fixture
def one(kernel):
    kernel.run("import matplotlib.pyplot as pyplot\none = dlnb.workers.local(1, name='one')")
    yield
    kernel.run("one.terminate()")


def test_figures_with_the_notebooks_own_pyplot_and_none_from_a_call(kernel, one):
    call = "def draw():\n    pyplot.plot([1]); pyplot.show(); return pyplot.get_fignums()\none.run(draw)"
    for _ in range(2):
        cell = kernel.run(call)
        assert cell.text == "[[1]]" and pictures_of(cell) == 0
        assert pictures_of(kernel.run("%%remote one\npass")) == 0
        cell = kernel.run("%%remote one\nfor _ in range(3):\n    pyplot.plot([1]); pyplot.show(); pyplot.close()")
        assert pictures_of(cell) == 3 and cell.text == ""


def test_forked_processes_display_too_and_a_jpeg_stays_one(kernel, one):
    code = """%%remote one
import multiprocessing, IPython.display, PIL.Image
PIL.Image.new('RGB', (4, 4)).save('a.jpg')
def five():
    for _ in range(5):
        display(IPython.display.Image('a.jpg'))
children = [multiprocessing.get_context('fork').Process(target=five) for _ in range(4)]
[each.start() for each in children], [each.join() for each in children], os.remove('a.jpg');
"""
    assert pictures_of(kernel.run(code), "image/jpeg") == 20


def test_a_remote_cell_clears_and_updates_its_output(kernel, one):
    code = """%%remote one
from IPython.display import clear_output
figure = pyplot.plot([1])[0].figure
display(figure, display_id=True).update(figure)
clear_output(wait=True)
"""
    seen = []

    def note(message):
        if message["msg_type"] in ("clear_output", "stream") or "image/png" in message["content"].get("data", ()):
            seen.append(message["msg_type"])

    kernel.client.execute_interactive(code, output_hook=note, timeout=180)
    assert seen == ["display_data", "update_display_data", "clear_output", "display_data"]


def test_the_error_is_the_cause_and_not_that_of_the_rank_whose_peer_has_gone(kernel):
    code = """%%remote both
import torch, torch.distributed as dist
dist.init_process_group('gloo')
try:
    dist.barrier()
    if dist.get_rank() == 0:
        raise ValueError('the cause')
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
"""
    assert "ValueError: the cause" in kernel.run(code).text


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
