import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlnb
from dlnb.profiler import api, recording
from dlnb.profiler.store import file_format, history
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import End, Facts, Mark, Sample, Steps
from tests.support import loops

SAMPLE = Path(__file__).parents[2] / "samples" / "recording-v1.dperf"


def figures(rec):
    return rec._history.status, rec.steps, rec.phases, rec.peak_memory, rec.findings


def test_saved_streamed_and_pickled_recordings_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("DLNB_HOME", str(tmp_path))
    with dlnb.profile(progress=False) as rec:
        loops.train(loops.small(), loops.loader())
    rec.save(path := tmp_path / "new folder" / "a $b.dperf")
    for again in (dlnb.profiler.load(path), api.latest(), pickle.loads(pickle.dumps(rec))):
        assert figures(again) == figures(rec) and str(again) == str(rec)
    with pytest.raises(OSError, match="could not be written"):
        rec.save(path / "below a file")


@st.composite
def recorded(draw):
    """A loop with slow steps here and there, its samples, and cells."""
    random, found, now = draw(st.randoms(use_true_random=True)), [], 0.0
    slow, phase = draw(st.sampled_from([0, 0.02, 0.2])), draw(st.integers(0, 4))
    found.append(Facts({"title": draw(st.text()), "cores": 4, "limit": 8 * 10**9, "ranks": {"rank0": draw(st.text())}}))
    for number in range(draw(st.sampled_from([0, 1, 9, 60, 150]))):
        phases = [random.uniform(0.005, 0.01) + (n == phase) * (random.random() < slow) for n in range(5)]
        start, now, steps = now, now + sum(phases), random.choice([0, 1, 1, 1, 1, 3])
        aside, compiles = random.choice([0, 0, phases[1]]), int(random.random() < slow / 4)
        found.append(Steps(start, now, steps, tuple(phases), 8 * steps, aside, sum(phases) - aside, compiles))
        memory = 1e9 + number * 1e7 * random.random()
        found.append(Sample(start, now, "fast", {"cpu": 4 * random.random(), "memory": memory, "held": memory}))
        found.append(Sample(start, now, "slow", {"free": 8e9 - memory, "core0": random.random(), "runnable": 2}))
        found += [Mark(now, f"[{number}]")] * (random.random() < 0.05)
    return [*found, End(now, draw(st.sampled_from(["finished", "failed", "killed"])))]


@given(recorded(), st.booleans(), st.sampled_from([2_000, 2**23]))
def test_whatever_is_recorded_reads_the_same_from_its_file(tmp_path, monkeypatch, found, merges, compacted_at):
    monkeypatch.setattr(history, "_RECENT", 40 if merges else 2048)
    monkeypatch.setattr(history, "_OLDER", 12)
    monkeypatch.setattr(file_format, "_COMPACT", compacted_at)
    rec, stream = recording.stored(History(found)), file_format.Stream(tmp_path / "streamed")
    rec.save(tmp_path / "saved")
    for start in range(0, len(found), 7):
        stream.add(found[start : start + 7])
    stream._file.close()
    for again in map(dlnb.profiler.load, [tmp_path / "saved", tmp_path / "streamed"]):
        assert list(again._history.records()) == list(rec._history.records())
        assert (again.steps, again.peak_memory, again.findings) == (rec.steps, rec.peak_memory, rec.findings)
        assert again.phases == pytest.approx(rec.phases) and str(again) == str(rec)


def test_a_file_of_format_1_with_slow_steps_opens(tmp_path):
    lines = SAMPLE.read_text().splitlines()
    steps = [{"type": "steps", "start": n, "end": n + 1, "steps": 1, "rows": 8, "aside": 0} for n in range(100)]
    for number, step in enumerate(steps):
        step |= {"phases": [0, 0.01, 0.01, 0, int(number % 50 == 9)], "longest": 0.02 + (number % 50 == 9)}
    (tmp_path / "slow").write_text("\n".join([lines[0], *map(json.dumps, steps)]))
    (finding,) = dlnb.profiler.load(tmp_path / "slow").findings
    assert finding.kind == "slow-steps" and "lost in the other phase" in finding.evidence


def test_format_1_opens():
    rec = dlnb.profiler.load(SAMPLE)
    lines = list(map(json.loads, SAMPLE.read_text().splitlines()))
    assert rec.phases["data"] == pytest.approx(sum(line["phases"][0] for line in lines if line.get("type") == "steps"))
    assert (rec._history.status, rec.steps, [each.kind for each in rec.findings]) == ("finished", 24, ["data-bound"])
    assert rec.peak_memory > 1e8 and "aten::" in str(rec)
    assert [axes.get_title("left") for axes in rec.plot().axes][:3] == ["step time", "CPU, in cores", "memory"]


def test_format_2_opens():
    rec = dlnb.profiler.load(SAMPLE.with_name("recording-v2.dperf"))
    found = {each.kind: each.evidence for each in rec.findings}
    assert rec.steps == 24 and "`kept`, " in found["memory-growth"] and "train.py, line 6" in found["data-bound"]
    assert rec.trials[-1].helps and "num_workers=" in rec.trials[-1].code and "Best combination" in str(rec)


@settings(max_examples=25)
@given(st.data())
def test_a_file_that_is_cut_off_opens_up_to_its_last_whole_record(tmp_path, data):
    whole = SAMPLE.read_bytes()
    kept = whole[: data.draw(st.integers(whole.index(b"\n") + 1, len(whole) - 2))]
    (path := tmp_path / "cut.dperf").write_bytes(kept + data.draw(st.sampled_from([b"", b"\0" * 99])))
    rec = dlnb.profiler.load(path)
    least = sum(json.loads(line).get("steps", 0) for line in kept.split(b"\n")[:-1])
    assert rec._history.status == "cut off" and least <= rec.steps <= least + 1 and "breaks off" in str(rec)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"version": 1', b'"version": 3', "version 3, and this dlnb reads up to 2. Upgrade"),
        (b"dlnb recording", b"dlnb checkpoint", "is not a dlnb recording"),
        (b'{"format"', b"\x89PNG", "is not a dlnb recording"),
        (b'"rows":8', b'"rows":"8"', r"damaged in line \d+"),
        (b'"type":"sample"', b'"type":"sam', r"damaged in line \d+"),
    ],
)
def test_other_files_say_what_they_are(tmp_path, old, new, words):
    (tmp_path / "other").write_bytes(SAMPLE.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=words):
        dlnb.profiler.load(tmp_path / "other")


def test_a_file_that_went_through_a_windows_editor(tmp_path):
    (tmp_path / "edited").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert figures(dlnb.profiler.load(tmp_path / "edited")) == figures(dlnb.profiler.load(SAMPLE))


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 10**9)), min_size=1, max_size=300))
def test_merging_keeps_sums_means_and_extremes(monkeypatch, readings):
    monkeypatch.setattr(history, "_RECENT", 4)
    monkeypatch.setattr(history, "_OLDER", 12)
    whole, time = History(), 0
    for length, value in readings:
        whole.add(Sample(time, time + length, "fast", {"memory": value}))
        whole.add(Steps(time, time + length, 1, (length, 0, 0, 0, 0), value, 0, length))
        time += length
    records = list(whole.records())
    again, values = History(records), [value for _, value in readings]
    assert len(records) <= 1 + 2 * 16 and (again.lowest("memory"), again.highest("memory")) == (
        min(values),
        max(values),
    )
    assert again.mean("memory") == pytest.approx(sum(length * value for length, value in readings) / time)
    assert (again.total.steps, again.total.rows, again.total.seconds) == (len(values), sum(values), time)


def test_a_long_stream_stays_small_and_shows_its_one_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(file_format, "_COMPACT", 500_000)
    stream = file_format.Stream(tmp_path / "long")
    for start in range(0, 40_000, 100):
        stream.add([Sample(n, n + 1, "fast", {"memory": 9e9 if n == 777 else 1e9}) for n in range(start, start + 100)])
    rec = dlnb.profiler.load(tmp_path / "long")
    assert (tmp_path / "long").stat().st_size < 1e6 and (rec._history.seconds, rec.peak_memory) == (40_000, 9e9)
    assert rec.plot().axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == 9e9


def test_the_cpu_chart_leaves_out_a_last_sample_that_is_too_short_to_measure():
    samples = [Sample(n / 10, (n + 1) / 10, "fast", {"cpu": float(n != 4)}) for n in range(10)]
    rec = recording.stored(History([*samples, Sample(1, 1.002, "fast", {"cpu": 0.0}), End(1.002, "finished")]))
    assert list(rec.plot().axes[0].lines[0].get_ydata()) == [1, 1, 1, 1, 0, 1, 1, 1, 1, 1]


def test_the_trace_has_each_step_with_its_phases_inside(tmp_path):
    rec = dlnb.profiler.load(SAMPLE)
    rec.export_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    steps = [event for event in slices if event["name"] not in rec.phases]
    assert [step["name"] for step in steps][:24] == [f"step {number}" for number in range(1, 25)]
    for name, seconds in rec.phases.items():
        parts = [event for event in slices if event["name"] == name]
        assert sum(part["dur"] for part in parts) == pytest.approx(1e6 * seconds, abs=30)
        assert all(sum(s["ts"] <= p["ts"] <= s["ts"] + s["dur"] - p["dur"] for s in steps) == 1 for p in parts)
    assert {"cpu", "memory"} <= {event["name"] for event in events if event["ph"] == "C"}


def made(data, rows, *more):
    steps = [Steps(n, n + 1, 1, (data + 9 * (n == 0), 0.1, 0.1, 0, 0), rows, 0, 0.2 + data) for n in range(20)]
    return recording.stored(History([*steps, *more, End(20, "finished")]))


def test_compare_leaves_out_the_warm_up_and_counts_samples(tmp_path):
    made(0.6, 8).save(tmp_path / "before")
    change = dlnb.profiler.compare(tmp_path / "before", made(0, 16))
    assert change._speedup == pytest.approx(8) and change._figures["data"] == pytest.approx((0.6, 0))
    assert "findings data-bound none" in " ".join(str(change).split())
    assert sum(bar.get_width() for bar in change.plot().axes[0].patches) == pytest.approx(1)
    assert "8.00x" in change._repr_mimebundle_()["text/html"]
    with pytest.raises(TypeError, match="`after` must be a recording"):
        dlnb.profiler.compare(made(0, 1), None)


@pytest.mark.filterwarnings("error")
def test_texts_stay_text():
    bad = r"<img src=x onerror=alert(1)>$\wrong$"
    ops = {"steps": 1, "on_gpu": False, "operators": [[bad, 1, 1]], "modules": []}
    rec = made(0, 1, Facts({"title": bad, "no_gpu": bad, "ops": ops}), Mark(1, bad))
    html = rec._repr_mimebundle_()["text/html"]
    assert "<img src=x" not in html and html.count("&lt;img src=x") == 3
