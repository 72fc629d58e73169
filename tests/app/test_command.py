import subprocess
import sys
from pathlib import Path

import pytest

import dlnb

COMMAND = [Path(sys.executable).with_name("dlnb"), "profile"]


def run(folder, *words):
    return subprocess.run([*COMMAND, *words], cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('why')", "1 / 0", "def"])
def test_a_script_runs_as_under_python(tmp_path, ending):
    (tmp_path / "beside.py").write_text("name = 'beside'")
    (tmp_path / "a b.py").write_text(f"import sys, beside\nprint(__name__, sys.argv[1:], beside.name)\n{ending}\n")
    plain = subprocess.run([sys.executable, "a b.py", "--ops", "-x"], cwd=tmp_path, capture_output=True, text=True)
    done = run(tmp_path, "a b.py", "--ops", "-x")
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr in done.stderr and f"dperf {'failed' if ending else 'finished'}: time" in done.stderr


@pytest.mark.slow
def test_steps_are_counted_saved_and_shown_again(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nweight = torch.ones(1, requires_grad=True)\noptimizer = torch.optim.SGD([weight], 0.1)\n"
        "for _ in range(7):\n    weight.sum().backward()\n    optimizer.step()\n"
    )
    assert "steps 7" in run(tmp_path, "--save", "run.dperf", "train.py").stderr
    assert dlnb.profiler.load(tmp_path / "run.dperf").steps == 7 and "steps 7" in run(tmp_path, "last").stdout


def test_it_lasts_as_long_as_the_scripts_threads_and_exit_handlers(tmp_path):
    (tmp_path / "late.py").write_text(
        "import atexit, pickle, sys, threading\nclass Own: pass\n"
        "def late(): print(sys.argv, type(pickle.loads(pickle.dumps(Own()))).__name__, file=sys.stderr)\n"
        "threading.Timer(0.3, late).start()\natexit.register(late)\n"
    )
    assert run(tmp_path, "--", "late.py").stderr.partition("dperf finished")[0].count("['late.py'] Own") == 2


@pytest.mark.parametrize(("words", "error"), [([], "either a script"), (["none.py"], "no file none.py")])
def test_mistakes(tmp_path, words, error):
    done = run(tmp_path, *words)
    assert done.returncode == 2 and error in done.stderr and "Traceback" not in done.stderr
