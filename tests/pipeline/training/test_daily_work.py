"""`collate`, `augment`, a loss with mappings, named schedules, the history's details, names and `compare`."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dlnb
from tests.support import kernel as kernels
from tests.support.own_loops import shown
from tests.support.plain import assert_same, batches, fit, mlp, plain_loop, sgd

ROWS = [{"ids": list(range(1, 2 + n % 5)), "label": n % 4} for n in range(10)]


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["ids"]) for row in rows], batch_first=True)
    return ids, torch.tensor([row["label"] for row in rows])


def bag():
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(9, 6, padding_idx=0), nn.Linear(6, 4)).double()


def table(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize("kind", [list, lambda rows: torch.utils.data.Subset(rows, range(len(rows))), table])
def test_collate_batches_the_rows_of_data_and_of_val(kind):
    seen = []

    def collate(rows):
        seen.append(padded(rows))
        return seen[-1]

    model, plain = bag(), bag()
    run = fit(model, kind(ROWS), batch_size=4, collate=collate, optimizer=sgd(model), val=kind(ROWS[:3]))
    trained = [batch for batch in seen if len(batch[1]) != 3]
    assert sorted(torch.cat([labels for _, labels in trained]).tolist()) == sorted(row["label"] for row in ROWS)
    assert_same(run.losses, plain_loop(plain, trained, F.cross_entropy, sgd(plain)))
    assert_same(model, plain)
    ids, labels = padded(ROWS[:3])
    assert_same(run.history[-1]["val_loss"], F.cross_entropy(plain(ids), labels).item())


class Keywords(nn.Module):
    def __init__(self, wrap=lambda output: output):
        super().__init__()
        self.inner, self.wrap = mlp(), wrap

    def forward(self, x):
        return self.wrap(self.inner(x))


def test_a_table_needs_no_collate_unless_its_rows_are_ragged():
    ((x, y),), model, plain = batches(6), Keywords().float(), Keywords().float()
    rows = table([{"x": row.tolist(), "label": int(label), "text": "unused"} for row, label in zip(x, y, strict=True)])
    fit(model, rows, batch_size=6, optimizer=sgd(model))
    plain_loop(plain, [(x.float(), y)], F.cross_entropy, sgd(plain))
    assert_same(model, plain, 1e-6)
    with pytest.raises(RuntimeError, match="Give `collate`"):
        fit(bag(), table(ROWS), batch_size=8)
    with pytest.raises(ValueError, match="give `batch_size`"):
        fit(bag(), table(ROWS))
    with pytest.raises(ValueError, match="as collate_fn"):
        fit(bag(), DataLoader(ROWS, 2), collate=padded)


@pytest.mark.parametrize("layout", [{}, {"stages": 2, "chunks": 3}])
@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda output: output, "cross_entropy"),
        (lambda output: {"sample": output}, "cross_entropy"),
        (lambda output: {"logits": output}, lambda output, target: F.cross_entropy(output["logits"], target)),
    ],
)
def test_a_loss_with_batches_that_are_mappings(wrap, loss, layout, engine):
    model, plain = Keywords(wrap), Keywords()
    data = [{"x": x, "labels": y, "row": torch.arange(len(y))} for x, y in batches()]
    run = fit(model, data, loss=loss, optimizer=sgd(model), val=data, **layout)
    assert_same(run.losses, plain_loop(plain, batches(), F.cross_entropy, sgd(plain)))
    assert_same(model, plain)


def test_an_output_with_a_sample_and_a_mapping_without_a_target():
    model, plain = Keywords(lambda output: SimpleNamespace(sample=output)), Keywords()
    fit(model, batches(), optimizer=sgd(model))
    plain_loop(plain, batches(), F.cross_entropy, sgd(plain))
    assert_same(model, plain)
    data = [{"x": x, "noise": x[:, :4]} for x, _ in batches()]
    with pytest.raises(TypeError, match="needs the key labels or target"):
        fit(model, data, loss="mse")
    fit(model, data, loss=lambda output, batch: F.mse_loss(output.sample, batch["noise"]), optimizer=sgd(model))
    plain_loop(plain, [tuple(batch.values()) for batch in data], F.mse_loss, sgd(plain))
    assert_same(model, plain)


def test_augment_follows_prepare_and_leaves_validation_alone():
    model, plain, data = mlp(), mlp(), batches()
    options = {"prepare": lambda batch: (batch[0] + 1, batch[1]), "augment": lambda batch: (2 * batch[0], batch[1])}
    run = fit(model, data, optimizer=sgd(model), val=data[:1], **options)
    assert_same(run.losses, plain_loop(plain, [(2 * (x + 1), y) for x, y in data], F.cross_entropy, sgd(plain)))
    assert_same(run.history[-1]["val_loss"], F.cross_entropy(plain(data[0][0] + 1), data[0][1]).item())


@pytest.mark.parametrize("name", ["cosine", "linear", None])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (3, 3), (0.2, 2)])
def test_a_named_schedule_is_that_of_transformers_also_after_a_resume(name, warmup, steps, tmp_path):
    from transformers import get_scheduler

    def stop(run, logs):
        if logs["step"] == 4:
            run.stop()

    model, plain = mlp(), mlp()
    options = {"lr_scheduler": name, "warmup": warmup, "epochs": 3, "save": tmp_path}
    fit(first := mlp(), batches(), optimizer=sgd(first), callbacks=[stop], **options)
    fit(model, batches(), optimizer=sgd(model), resume=True, **options)
    schedule = get_scheduler(name or "constant_with_warmup", optimizer := sgd(plain), steps, 9)
    plain_loop(plain, batches(), F.cross_entropy, optimizer, epochs=3, scheduler=schedule)
    assert_same(model, plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler": "cosin"}, "Did you mean cosine"),
        ({"lr_scheduler": "cosine", "lr_every": "epoch"}, "Leave `lr_every` out"),
        ({"lr_scheduler": torch.optim.lr_scheduler.LinearLR, "warmup": 2}, "given by name"),
        ({"lr_scheduler": "linear", "data": iter(batches())}, "Give `steps`"),
        ({"warmup": 2.5}, "whole number"),
        ({"resume": "runs/a"}, 'Write `save="runs/a"` and `resume=True`'),
        ({"augment": lambda x, y: (x, y)}, r"called as function\(batch\)"),
        ({"name": 3}, "must be a text"),
        ({"val": lambda model, loader: {}}, r"called as function\(model\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dlnb.Error, match=message):
        fit(mlp(), **{"data": batches()} | options)


@pytest.mark.parametrize("options", [{}, {"clip": 0.1}, {"stages": 2, "chunks": 2}])
def test_the_history_has_the_gradients_norm_and_each_groups_rate(options, engine, tmp_path):
    def grouped(model):
        return torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2:].parameters()}], 0.1)

    model, plain, norms = mlp(), mlp(), []
    for steps in (2, 3):
        run = fit(model, batches(), optimizer=grouped(model), steps=steps, save=tmp_path, resume=True, **options)
    optimizer = grouped(plain)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), options.get("clip", math.inf)).item())
        optimizer.step()
    assert_same([entry["grad_norm"] for entry in run.history], norms)
    assert [(entry["lr"], entry["lr_0"], entry["lr_1"]) for entry in run.history] == [(0.3, 0.3, 0.1)] * 3


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"val": [(torch.ones(4, 5).double(), torch.zeros(4).long())]}, RuntimeError),
        ({"val": [(torch.ones(4, 6).double(), torch.full((4,), 9))]}, IndexError),
        ({"val": batches(), "metrics": {"f1": lambda output, target: output.nothing}}, AttributeError),
    ],
)
def test_a_validation_that_cannot_work_fails_before_the_first_step(options, error):
    with pytest.raises(error):
        fit(model := mlp(), batches(), **options)
    assert_same(model, mlp(), 0)


def test_a_metric_that_needs_more_than_one_batch_does_not_fail():
    def needs_all(output, target):
        if len(target) < 33:
            raise ValueError("Only one class is present.")
        return 1.0

    assert fit(mlp(), batches(), val=batches(), metrics={"auc": needs_all}).history[-1]["auc"] == 1


def test_a_loss_that_fails_shows_the_shapes():
    with pytest.raises(RuntimeError) as raised:
        fit(mlp(), [(x, y[:, None].repeat(1, 2)) for x, y in batches()])
    assert "dlnb: the loss got the output float64[11, 4] and the target int64[11, 2]." in raised.value.__notes__


def test_a_run_says_whose_weights_it_goes_on_from():
    model = mlp(seed=77)
    assert "goes on from" not in shown(fit(model, batches(), name="warm-up"))
    assert "goes on from the weights that warm-up trained" in shown(second := fit(model, batches()))
    with dlnb.pipelined(model, progress=False, devices="cpu") as third:
        model(batches()[0][0])
    assert f"that {second.name} trained" in shown(third) and second.name.startswith("run ")
    model.load_state_dict(mlp(seed=77).state_dict())
    assert "goes on from" not in shown(fit(model, batches()))


def test_compare_shows_what_differs_and_each_runs_best():
    slow = fit(mlp(), batches(), lr=1e-3, val=batches(), epochs=3, name="<b>slow</b>")
    fast = fit(mlp(), batches(), lr=0.05, val=batches(), epochs=3, best="max:val_accuracy", name="fast")
    found = dlnb.compare(slow, fast)
    header, *rows = (line.split("  ") for line in repr(found).splitlines())
    assert [word.strip() for word in header if word] == ["run", "status", "steps", "best result", "lr", "best"]
    assert f"val_loss {min(each.get('val_loss', 9) for each in slow.history):.4g} at step 9" in "".join(rows[0])
    assert f"val_accuracy {max(each.get('val_accuracy', 0) for each in fast.history):.4g}" in "".join(rows[1])
    curves = {line.get_label(): list(line.get_ydata()) for line in found.plot().axes[0].lines}
    assert curves == {"<b>slow</b>": slow.losses, "fast": fast.losses}
    assert "<b>slow" not in found._repr_mimebundle_()["text/html"]
    assert "<b>slow</b>" in repr(dlnb.compare()) and "fast" in repr(dlnb.compare("fast"))
    with pytest.raises(ValueError, match="Did you mean fast"):
        dlnb.compare("fats")


@pytest.mark.slow
def test_habits_from_other_tools_get_the_right_hint(tmp_path):
    hints = {
        "model data --accumulate 4": "--chunks N",
        "model data --gradient_accumulation_steps=4": "--chunks N",
        "model data --learning-rate 1e-3": "Write --lr.",
        "model data --resume runs/a": "Write --save runs/a --resume.",
        "model data --resume latest": "Write --save latest --resume.",
        "model X y --loss mse": "%gpipe model (X, y) --batch-size 32",
    }
    with kernels.start(tmp_path) as kernel:
        kernel.run(kernels.SETUP + "X, y = data[0]")
        assert [line for line, hint in hints.items() if hint not in kernel.run(f"%gpipe {line}").text] == []
        assert (
            kernel.run("%gpipe --resume model data --loss cross_entropy --save a --lr-scheduler cosine").status == "ok"
        )
