import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

import dlnb
from tests.support.waiting import interrupt_within, is_gone, until


def agent_of(cluster, index=0):
    return until(lambda: cluster._status().workers[index].use)["pid"]


@pytest.mark.slow
def test_jobs_run_in_order_with_their_inputs_and_outputs(pair, here, capsys):
    (here / "data").mkdir()
    (here / "data/x.txt").write_text("3")
    (here / "shared.txt").write_text("4")
    pair.put("shared.txt")

    def work(gate):
        while not gate.exists():
            time.sleep(0.02)
        total = int(Path("data/x.txt").read_text()) + int(Path("shared.txt").read_text()) + int(os.environ["RANK"])
        Path("out").mkdir()
        Path("out/total").write_text(str(total))
        Path("stray.bin").touch()
        print("total", total, os.environ["HF_TOKEN"])
        return total

    first = pair.submit(work, here / "go", inputs="data/x.txt", outputs={"out": "results", "absent": "absent"})
    second, third = pair.submit(lambda: "second"), pair.submit(lambda: "third")
    assert "only on the workers' disks" in capsys.readouterr().err
    until(lambda: first.status == "running")
    with pytest.raises(KeyboardInterrupt), interrupt_within("_poll"):
        first.wait()
    assert "goes on. job.cancel() ends it" in "".join(capsys.readouterr())
    second.cancel()
    assert [job.status for job in (first, second, third)] == ["running", "cancelled", "queued"]
    (here / "go").touch()
    assert third.wait() == ["third"] * 2 and first.wait() == first.wait() == [7, 8]
    assert [(here / name / "total").read_text() for name in ("results", "results.worker1")] == ["7", "8"]
    assert first.logs() == "[0] total 7 ***\n[1] total 8 ***\n"
    remarks = capsys.readouterr().err
    assert "wrote no absent" in remarks and f"cluster.get('job-{first._number}/stray.bin')" in remarks
    assert pair.jobs()[-3:] == [first, second, third]
    with pytest.raises(dlnb.Error, match="was cancelled"):
        second.wait()


def test_a_connection_that_was_cut_after_its_answer_is_not_used_again(pair):
    worker = pair._workers[0]
    with worker.connect() as link:
        link.ask("ping")
        link.disconnect()
    assert worker.ask("ping") is None and not worker.lost


@pytest.mark.slow
def test_a_failure_stops_the_other_worker_and_both_retry_with_no_notebook_watching(pair, here):
    def work():
        rank, attempt = os.environ["RANK"], os.environ["DLNB_ATTEMPT"]
        with Path("attempts").open("a") as file:
            file.write(attempt)
        (here / f"{rank}-{attempt}").touch()
        if attempt == "3":
            return rank
        while rank == "0" or not (here / f"0-{attempt}").exists():
            time.sleep(0.02)
        raise ArithmeticError(f"attempt {attempt}")

    job = pair.submit(work, retries=2)
    until((here / "1-3").exists)
    assert job.wait() == ["0", "1"] and job.logs().count("[1] ArithmeticError") == 2
    for path in here.glob("?-?"):
        path.unlink()
    with pytest.raises(ArithmeticError, match=r"(?s)rank 1 failed.*raise Arith.*attempt 2"):
        pair.submit(work, retries=1, outputs="attempts").wait()
    assert (here / "attempts").read_text() == (here / "attempts.worker1").read_text() == "12"


@pytest.mark.slow
def test_cancel_ends_even_a_process_that_has_left_its_tree(pair, here):
    (here / "run.sh").write_text(
        f"""trap '' TERM
        (env -i setsid sh -c 'echo $$ > {here}/stray$0; exec sleep 600' $RANK &)
        echo "$1"; sleep 600"""
    )
    job = pair.submit("run.sh", "$(echo text); 'only'")
    strays = [int(until(lambda n=n: (p := here / f"stray{n}").exists() and p.read_text())) for n in (0, 1)]
    job.cancel()
    assert job.status == "cancelled" and all(map(is_gone, strays)) and "[1] $(echo text); 'only'" in job.logs()


def test_a_script_takes_its_modules_along_and_its_failure_quotes_its_log(pair, here):
    (here / "code").mkdir()
    (here / "code/helper.py").write_text("WORD = 'beside'")
    (here / "code/train.py").write_text("import sys, helper\nprint(helper.WORD, sys.argv[1:])\nsys.exit(4)")
    with pytest.raises(dlnb.Error, match=r"(?s)exited with status 4.*beside \['--lr', '0.1'\]"):
        pair.submit("code/train.py", "--lr", 0.1).wait()


def wheel(folder):
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "WORD = 'installed'")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return ["--no-index", f"--find-links {folder}", "tiny"]


@pytest.mark.slow
def test_a_project_gets_its_requirements_once_and_leaves_out_what_git_ignores(pair, here):
    project = here / "project"
    (project / "big").mkdir(parents=True)
    (project / "big/weights").touch()
    (project / ".gitignore").write_text("big/")
    (project / "requirements.txt").write_text("\r\n".join(wheel(here)), encoding="utf-16")
    (project / "main.py").write_text(
        "import os, tiny, psutil\nprint(tiny.WORD, os.path.exists('big'), os.path.exists('.git'))"
    )
    subprocess.run(["git", "init", "-q", project], check=True)
    first, second = pair.submit(project), pair.submit(project, "main.py")
    assert second.wait() == [None, None] and "[1] installed False False" in second.logs()
    assert first.logs().count("Successfully installed tiny") == 1 and second.logs().count("cached") == 2
    with pytest.raises(dlnb.Error, match=r"(?s)could not be prepared.*No matching distribution found for absent"):
        pair.submit(print, requirements=["--no-index", "absent"]).wait()


@pytest.mark.slow
def test_a_clusters_own_requirements_and_one_that_cant_be_installed(here):
    with dlnb.workers.local(name="own", requirements=wheel(here)) as cluster:
        assert cluster.run(lambda: __import__("tiny").WORD) == ["installed"]
    with pytest.raises(dlnb.Error, match="No matching distribution found for absent"):
        dlnb.workers.local(name="own", requirements=["--no-index", "absent"])
    assert "own" not in [each.name for each in dlnb.workers.clusters()]


@pytest.mark.slow
def test_a_job_outlives_a_killed_kernel_and_a_killed_agent(here):
    program = """
import dlnb, os, pathlib, sys, time
def work(gate):
    print("begun")
    while not gate.exists():
        time.sleep(0.02)
    pathlib.Path("model").write_text("weights")
    return Result(7)
class Result:
    def __init__(self, value): self.value = value
cluster = dlnb.workers.local(name="lasting")
cluster.submit(work, pathlib.Path("go").absolute(), outputs="model")
cluster.submit(lambda: "next")
print(cluster.run(os.getpid)[0], flush=True)
os.kill(os.getpid(), 9)
"""
    runner = int(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout)
    until(lambda: is_gone(runner))
    with dlnb.workers.attach("lasting") as cluster:
        first, second = cluster.jobs()
        until(lambda: first.logs() == "begun\n")
        agent, folder = agent_of(cluster), Path(cluster._record.places[0].folder)
        cluster._workers[0].close_connections()
        os.kill(agent, signal.SIGKILL)
        (here / "go").touch()
        until(lambda: json.loads((folder / "jobs/2/state.json").read_text())["status"] == "finished")
        assert agent_of(cluster) != agent
    # Terminating has fetched what was only on the worker.
    assert (here / "model").read_text() == "weights" and first.wait()[0].value == 7 and second.wait() == ["next"]
    assert first.logs() == "begun\n" and first.status == "finished"


@pytest.mark.slow
def test_a_job_whose_supervisor_dies_fails_and_keeps_its_outputs(pair, here):
    def work():
        Path("saved").write_text("so far")
        print(os.getpid(), flush=True)
        time.sleep(600)

    job = pair.submit(work, outputs="saved")
    until(lambda: job.logs().count("\n") == 2)
    pids = [int(line.split()[1]) for line in job.logs().splitlines()]
    psutil.Process(pids[1]).parent().kill()
    with pytest.raises(dlnb.Error, match="supervisor died"):
        job.wait()
    assert all(map(is_gone, pids)) and (here / "saved.worker1").read_text() == "so far"
    assert pair.submit(lambda: 1).wait() == [1, 1]


@pytest.mark.parametrize(
    ("what", "options", "words"),
    [
        ("train.py --lr 1", {}, "Give its arguments apart"),
        (".", {}, "has none of"),
        (3, {}, "a function, a script or a folder"),
        (print, {"inputs": "absent"}, "There is no .*absent"),
        (print, {"outputs": "gs://bucket/x"}, "not a path within|local paths and s3"),
        (print, {"outputs": {"../x": "x"}}, "not a path within"),
        (print, {"outputs": ["a", "a/b"]}, "overlap"),
        (print, {"outputs": "/dev/null/x"}, "could not be written"),
        (print, {"retries": -1}, "whole number"),
        (print, {"requirements": "absent.txt"}, "no requirements file"),
    ],
)
def test_what_is_refused_queues_nothing(pair, here, what, options, words):
    before = len(pair.jobs())
    with pytest.raises(dlnb.Error, match=words):
        pair.submit(what, **options)
    assert len(pair.jobs()) == before


def test_a_folder_outside_a_repository_obeys_its_gitignore(tmp_path):
    from dlnb.workers.jobs import job_spec

    for name, text in {".gitignore": ".env\n", ".env": "KEY=1", "main.py": ""}.items():
        (tmp_path / name).write_text(text)
    assert {entry.name for entry in job_spec.work_of(tmp_path, (), tmp_path).files} == {".", ".gitignore", "main.py"}


@pytest.mark.slow
def test_a_job_of_the_first_format_is_fetched_and_a_foreground_agent_runs_the_next(here):
    with dlnb.workers.local(name="older") as cluster:
        home = Path(cluster._record.places[0].folder)
        shutil.copytree(Path(__file__).parents[2] / "samples/job-v1", home / "jobs/1")
        (home / "files/job-1").mkdir()
        (home / "files/job-1/out").write_text("made")
        (job,) = cluster.jobs()
        assert (job.wait(), job.logs(), (here / "out").read_text()) == ([None], "epoch 1\n", "made")

        agent = agent_of(cluster)
        cluster._workers[0].close_connections()  # Or the connection would start another.
        os.kill(agent, signal.SIGKILL)
        until(lambda: is_gone(agent))
        with subprocess.Popen([Path(sys.executable).with_name("dlnb"), "worker", home]) as front:
            try:
                until(lambda: json.loads((home / "heartbeat.json").read_bytes())["pid"] == front.pid)
                assert cluster.submit(lambda: psutil.Process().parents()[1].pid).wait() == [front.pid]
            finally:
                front.kill()
