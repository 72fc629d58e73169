"""Planted causes in a real kernel, whose memory `setrlimit` bounds. The advice is pasted, and has to work."""

import os
import re
import signal
import sys

import pytest

from tests.support import kernel as kernels
from tests.support.memory_faults import DEEP, LEAKS, RUNNING_OUT, SETUP, SMALL, names_the_holder

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")]


@pytest.fixture
def kernel(tmp_path):
    with kernels.start(tmp_path) as kernel:
        assert kernel.run(SETUP).status == "ok"
        yield kernel


def finding(kernel, kind):
    found = eval(kernel.run("print([(each.kind, each.evidence, each.advice) for each in rec.findings])").text)
    assert kind in [each[0] for each in found], found
    assert kind != "out-of-memory" or found[0][0] == kind
    return next(each[1:] for each in found if each[0] == kind)


def profiled(kernel, fault):
    for cell in fault.before:
        kernel.run(cell)
    return kernel.run(f"%%dperf --out rec --progress off\n{fault.cell}")


def lines_in(advice):
    return re.findall(r"^ {4}(.*)", advice, re.M)


@pytest.mark.parametrize("name", RUNNING_OUT)
def test_the_holder_is_named_and_the_advice_makes_the_cell_run(kernel, name):
    fault = RUNNING_OUT[name]
    assert profiled(kernel, fault).status == "error"
    evidence, advice = finding(kernel, "out-of-memory")
    assert names_the_holder("out-of-memory", evidence, fault), evidence
    assert ("x as large as the usual 100 \N{MULTIPLICATION SIGN} 16" in evidence) == (name == "one long batch")
    if "sum" in name:
        assert re.search(r"line 5: `total \+= ", advice)
        return
    if name in ("activations", "one long batch"):
        assert "(`model.layers[*].mlp` " in evidence
    top = [line for line in lines_in(advice) if line.startswith("%%gpipe model --memory")]
    assert bool(top) == fault.holder.startswith(("activations", "optimizer"))
    assert kernel.run("\n".join(line for line in lines_in(advice) if line not in top)).status == "ok"
    assert ("make the optimizer again" in advice) == (name == "optimizer state")
    kernel.run("opt = type(opt)(model.parameters(), amsgrad=True)" * (name == "optimizer state"))
    again = kernel.run("\n".join([*top, fault.cell]))
    assert again.status == "ok", again.text


TRAINER = """
from transformers import Trainer, TrainingArguments
class Scored(Net):
    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.layers(x), labels)}
model = Scored(12, 16, 2048)
def train(length):
    args = TrainingArguments("out", max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True)
    Trainer(model, args, train_dataset=[{"x": x, "labels": x} for x in torch.randn(16, length, 16)]).train()
"""
LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(12, 16, 2048)
    def training_step(self, x):
        return self.net(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model = Lit()
def train(length):
    trainer = lightning.Trainer(max_steps=2, barebones=True, accelerator="cpu")
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, length, 16), 8))
"""


@pytest.mark.parametrize("setup", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
def test_a_trainer_that_runs_out_fits_under_the_advised_line(kernel, setup):
    assert kernel.run(f"{setup}\ntrain(1)\nlimit(400e6)").status == "ok"
    assert kernel.run("%%dperf --out rec --progress off\ntrain(400)").status == "error"
    evidence, advice = finding(kernel, "out-of-memory")
    assert "Held by: activations" in evidence
    *freeing, top = lines_in(advice)
    assert top.startswith("%%gpipe model --memory") and kernel.run("\n".join(freeing)).status == "ok"
    again = kernel.run(f"{top}\ntrain(400)")
    assert again.status == "ok", again.text


@pytest.mark.alone
@pytest.mark.parametrize("name", LEAKS)
def test_what_grows_is_named_with_its_line(kernel, name):
    assert profiled(kernel, LEAKS[name]).status == "ok"
    evidence, advice = finding(kernel, "memory-growth")
    assert names_the_holder("memory-growth", evidence, LEAKS[name]), evidence
    assert re.match(
        r"It grows at cell \[\d+\], line \d+: `.*(append\(|self.cache\[index\] =|hidden = rnn|total \+=)", advice
    )
    assert ("that keep" in evidence) == ("graphs" in name or "detached" in name)


@pytest.mark.alone
def test_findings_belong_to_their_cell_and_loop(kernel):
    kernel.run(f"{SMALL}%dperf on --out rec")
    kernel.run("time.sleep(1.2)")
    cell = kernel.run(
        "for _ in during(2, 0.02):\n    step(model, opt, torch.randn(8, 16))\n"
        "outputs = []\nfor _ in during(3):\n    outputs.append(model(torch.randn(1000, 16)))"
    )
    number = kernel.run("len(In) - 2").text
    assert f"memory-growth: In cell [{number}], line 4: `outputs`, " in cell.displays[-1]["text/plain"]
    assert "memory-growth" not in kernel.run("time.sleep(1.2)").displays[-1]["text/plain"]
    assert finding(kernel, "data-bound")[0].startswith(f"In cell [{number}], line 1: ")
    assert finding(kernel, "memory-growth")[0].startswith(f"In cell [{number}], line 4: ")


def test_what_the_cell_needs_is_never_advised_away(kernel):
    kernel.run(f"{DEEP}X = torch.ones(6_000_000, 16)\ndef batch():\n    return X[:3000]")
    kernel.run("data = torch.utils.data.TensorDataset(X)\nloader = torch.utils.data.DataLoader(data, 3000)")
    for cell, freed in [
        ("step(model, opt, batch())", []),
        ("step(model, opt, torch.ones(3000, 16))\nprint(X[0])", []),
        ("step(model, opt, next(iter(loader))[0])", []),
        ("step(model, opt, torch.ones(3000, 16))", ["del X, data, loader"]),
    ]:
        kernel.run("%dperf free\nlimit(300e6)")
        kernel.run(f"%%dperf --out rec --progress off\n{cell}")
        assert [line for line in lines_in(finding(kernel, "out-of-memory")[1]) if line.startswith("del")] == freed


def test_a_badge_opens_when_its_cell_runs_out(kernel):
    kernel.run(f"{DEEP}%dperf on")
    html = kernel.run("limit(400e6)\nstep(model, opt, torch.randn(3000, 16))").displays[-1]["text/html"]
    assert re.search(r"<details [^>]* open>.*out-of-memory.*%%gpipe model --memory", html, re.S)
    assert "out-of-memory" not in kernel.run("limit()").displays[-1]["text/html"]


def test_after_a_kill_the_next_kernel_names_the_holder_the_cell_and_the_line(tmp_path):
    """The sampler reads a container of the test's own, in which the test counts a kill as Linux would."""
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (group / "memory.events").write_text("oom_kill 0\n")
    env = os.environ | {"DLNB_HOME": str(tmp_path / "state"), "JPY_SESSION_NAME": "a.ipynb"}
    cell = (
        "kept = []\nfor _ in during(60, 0.02):\n    kept.append(np.ones(200_000))\n"
        "    if any('growing' in each.values and each.values['growing'] for each in rec._history.loops.values()):\n"
        "        print('ready', flush=True); time.sleep(60)"
    )

    class Killed(Exception):
        pass

    def kill(seen):
        if "ready" in seen.text:
            (group / "memory.events").write_text("oom_kill 1\n")
            os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
            raise Killed

    with kernels.start(tmp_path, env=env) as kernel, pytest.raises(Killed):
        root = f"from dlnb.profiler.sampler import client\nclient.ROOT = client.Path({str(tmp_path)!r})"
        kernel.run(f"%load_ext dlnb\nimport time, numpy as np\n{root}\n%dperf on --out rec")
        kernel.run(SETUP[SETUP.index("def during") : SETUP.index("def step")])
        kernel.run(cell, kill)
    with kernels.start(tmp_path, env=env) as kernel:
        wait = "while 'killed' not in repr(rec):\n    %dperf last --out rec"
        kernel.run(f"%load_ext dlnb\nrec = None\n{wait}")
        evidence, advice = finding(kernel, "out-of-memory")
    assert re.match(r"RAM ran out, last seen at cell \[\d\], line \d: .*Held by: `kept` ", evidence)
    assert "cell [3], line 3: `kept.append(" in advice
