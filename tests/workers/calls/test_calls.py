import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import dlnb
from dlnb.core.lines import BarPadder, final_lines
from tests.support.waiting import is_gone, until


def test_results_and_output_come_by_rank(pair, capsys):
    def work(base):
        rank = int(os.environ["RANK"])
        print("out", rank, "é")
        print("no end", end="", file=sys.stderr)
        os.system("echo from a child")
        return base + rank, json.loads(os.environ["TF_CONFIG"])["task"]["index"], os.environ["WORLD_SIZE"]

    assert pair.run(work, 10) == [(10, 0, "2"), (11, 1, "2")]
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["[0] from a child", "[0] out 0 é", "[1] from a child", "[1] out 1 é"]
    assert sorted(err.splitlines()) == ["[0] no end", "[1] no end"]
    assert pair.run(os.getpid) == pair.run(os.getpid, per_gpu=True)


def test_tensors_come_back_on_the_cpu_tied_and_without_the_rest_of_their_storage(pair):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight, x = model[0].weight, torch.randn(100_000, 3)

    def work(model, rows):
        model(rows).sum().backward()
        tag = torch.serialization.location_tag
        # As a GPU's are marked, which this machine could not load.
        torch.serialization.location_tag = lambda storage: "cuda:0"
        threading.Timer(2, setattr, [torch.serialization, "location_tag", tag]).start()
        return model, model[0].weight.grad, rows.untyped_storage().nbytes()

    (back, gradient, size), _ = pair.run(work, model, x[:2])
    model(x[:2]).sum().backward()
    assert back[0].weight is back[1].weight and size == 24
    torch.testing.assert_close((back.state_dict(), gradient), (model.state_dict(), model[0].weight.grad))


def test_a_class_comes_back_as_itself_and_unchanged(pair):
    @dataclasses.dataclass
    class Point:
        x: int

        def twice(self):
            return Point(2 * self.x)

    method = Point.twice
    assert pair.run(Point(2).twice) == [Point(4)] * 2
    assert Point.twice is method


def test_local_modules_go_along_and_edits_are_seen(pair, here):
    (here / "shop").mkdir()
    (here / "shop/__init__.py").write_text("from . import prices\n")
    (here / "shop/prices.py").write_text("def cost():\n    import tariff\n    return tariff.RATE\n")
    (here / "shop/names.txt").write_text("beside")
    (here / "shop/.env").write_text("private")
    (here / "tariff.py").write_text("RATE = 1\n")

    def work():
        import shop

        return shop.prices.cost(), sorted(set(os.listdir(shop.__path__[0])) - {"__pycache__"}), shop.__file__  # noqa: PTH208

    cost, files, where = pair.run(work)[1]
    assert (cost, files) == (1, ["__init__.py", "names.txt", "prices.py"]) and str(here) not in where
    (here / "tariff.py").write_text("RATE = 22\n")
    assert pair.run(work)[0][0] == 22


def test_an_error_has_its_traceback_and_its_class_and_stops_the_other_rank(pair, here):
    def work():
        if os.environ["RANK"] == "1":
            while not (here / "child").exists():
                time.sleep(0.01)
            return {}["absent"]
        child = subprocess.Popen(["sh", "-c", "trap '' INT; sleep 600"], start_new_session=True)
        (here / "draft").write_text(str(child.pid))
        (here / "draft").rename(here / "child")
        return time.sleep(600)

    before = pair.run(os.getpid)
    with pytest.raises(KeyError, match=r'(?s)^Rank 1 failed.*in work\n +return \{\}\["absent"\].*absent') as caught:
        pair.run(work)
    assert isinstance(caught.value, dlnb.Error) and "runner.py" not in str(caught.value)
    assert is_gone(int((here / "child").read_text())) and pair.run(os.getpid) == before


@pytest.mark.slow
def test_an_interrupt_cancels_even_work_that_ignores_it(pair, here, capsys):
    def work():
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        (here / os.environ["RANK"]).touch()
        time.sleep(600)

    def interrupt():
        until(lambda: (here / "0").exists() and (here / "1").exists())
        os.kill(os.getpid(), signal.SIGINT)

    before = pair.run(os.getpid)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pair.run(work)
    after = pair.run(os.getpid)
    assert after[0] == before[0] and is_gone(before[1])
    assert "Rank 1's process has ended" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9.*memory"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: threading.Lock(), "its result can't be sent"),
        (lambda: __import__("absent_package"), "don't have absent_package"),
        (lambda: b"\xff".decode(), "UnicodeDecodeError"),
        (lambda: input(), "EOFError"),
    ],
)
def test_other_ways_to_fail(pair, work, words):
    with pytest.raises(dlnb.Error, match=words):
        pair.run(work)
    assert pair.run(lambda: 1) == [1, 1]


def test_what_cant_be_sent_is_named(pair):
    with pytest.raises(TypeError, match="Argument 2 can't be sent.*generator"):
        pair.run(print, 1, (each for each in "ab"))
    with pytest.raises(TypeError, match=r"Pass f, not f\(\)"):
        pair.run(None)


def test_env_arrives_and_its_secrets_stay_out_of_output_errors_and_the_state_folder(pair, capsys):
    def work():
        secret = os.environ["HF_TOKEN"]
        for piece in (os.environ["MODE"], " ", secret[:5], secret[5:], "\n"):
            print(piece, end="", flush=True)
            time.sleep(0.05)
        raise ValueError(secret)

    assert pair.run(lambda: os.environ["HF_TOKEN"][::-1]) == ["eulav_terces_fh"] * 2
    with pytest.raises(ValueError, match=r"ValueError: \*\*\*"):
        pair.run(work)
    out = capsys.readouterr().out
    assert "training ***" in out and "hf_se" not in out
    assert (
        subprocess.run(["grep", "-rl", "hf_secret_" + "value", os.environ["DLNB_HOME"], "--exclude=*.py"]).returncode
        == 1
    )


def test_the_same_line_gives_the_same_cluster_and_terminate_leaves_nothing():
    with dlnb.workers.local(name="brief") as cluster:
        (pid,) = cluster.run(os.getpid)
        assert dlnb.workers.local(name="brief") is cluster is dlnb.workers.attach("brief")
        assert cluster.run(os.getpid) == [pid] and "brief" in repr(dlnb.workers.clusters())
        with pytest.raises(FileExistsError, match="brief is up, with other workers"):
            dlnb.workers.local(2, name="brief")
        folder = cluster._record.places[0].folder
        agent = until(lambda: cluster._status().workers[0].use)["pid"]
    assert is_gone(pid) and is_gone(agent) and not os.access(folder, os.F_OK)
    cluster.terminate()
    with pytest.raises(dlnb.Error, match="brief is terminated"):
        cluster.run(print)
    with pytest.raises(FileNotFoundError, match="no cluster named brief"):
        dlnb.workers.attach("brief")


def test_a_line_is_not_mixed_with_another_ranks_progress_bar():
    erase = BarPadder()
    assert erase("[0] 50% of 1234\r") + erase("[1] loss 7\n[1] x\n") == "[0] 50% of 1234\r[1] loss 7     \n[1] x\n"
    assert final_lines("[0] 1%\r[0] 2%\r\n[1] 1%\r[1] loss\n") == "[0] 2%\n[1] loss\n"


def test_a_rank_that_is_stopped_while_it_imports_keeps_a_whole_module(pair, here):
    (here / "slow.py").write_text(f"import pathlib, time\npathlib.Path('{here}/begun').touch()\ntime.sleep(0.5)")

    def work():
        if os.environ["RANK"] == "0":
            import slow  # noqa: F401

            time.sleep(600)
        while not (here / "begun").exists():
            time.sleep(0.01)
        raise ValueError

    with pytest.raises(ValueError, match="Rank 1"):
        pair.run(work)
    assert pair.run(lambda: "slow" in sys.modules) == [True, False]
