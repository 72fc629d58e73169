"""A metric that is a function has its value on the whole validation set."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

import dlnb
from dlnb.pipeline.metrics import metric_functions
from dlnb.pipeline.metrics.concat_batches import BatchOutputs
from tests.support import zoo
from tests.support.plain import assert_same, batches, both_engines, fit, mlp

METRICS = {
    "f1": lambda output, y: f1_score(y, output.argmax(1), average="macro"),
    "auc": lambda output, y: roc_auc_score(y == 0, output[:, 0]),
    "hits": lambda output, y: (output.argmax(1) == y).sum(),
    "rows right": lambda output, y: output.argmax(1) == y,
}


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(metric_functions, "memory_limit", lambda: 1000)


def measured(metric, parts):
    whole = metric_functions.FunctionMetrics({"it": metric}, torch.device("cpu"))
    for output, target in parts:
        whole.add(BatchOutputs(output, target, len(target), len(target)))
    return float(whole.result()["it"])


@both_engines
def test_metrics_that_are_no_mean_equal_scikit_learns():
    model, val = mlp(), batches(3, 1, 9, 2, 8, 7, seed=7)
    x, y = map(torch.cat, zip(*val, strict=True))
    last = fit(model, batches(), val=val, metrics=METRICS, stages=2, chunks=3).history[-1]
    expected = {name: np.mean(np.asarray(metric(model(x).detach(), y))).item() for name, metric in METRICS.items()}
    assert_same({name: last[name] for name in METRICS}, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_scikit_learn_reads_the_outputs_of_a_gpu():
    def last(device):
        logs = fit(mlp(), batches(), val=batches(9, 8, seed=7), metrics=METRICS, devices=device).history[-1]
        return [logs[name] for name in METRICS]

    assert_same(last("cuda:0"), last("cpu"))


def token_f1(logits, labels):
    counted = labels != -100
    return f1_score(labels[counted], logits.argmax(-1)[counted], average="macro")


def token_accuracy(logits, labels):
    counted = labels[:, 1:] != -100
    return (logits[:, :-1].argmax(-1) == labels[:, 1:])[counted].double().mean()


def sentences(sizes, seed=0):
    """Batches of different lengths, each with some padding of its own."""
    generator, found = torch.Generator().manual_seed(seed), []
    for rows, length in sizes:
        labels = torch.randint(3, (rows, length), generator=generator)
        labels[0, 2:] = -100
        found.append((torch.randn(rows, length, 3, generator=generator).double(), labels))
    return found


SIZES = st.lists(st.tuples(st.integers(2, 5), st.integers(4, 9)), min_size=3, max_size=12)


@settings(max_examples=15)
@given(SIZES)
def test_batches_of_different_lengths_count_as_all_their_tokens(sizes):
    parts = sentences(sizes)
    logits, labels = (torch.cat([each.flatten(0, 1) for each in column]) for column in zip(*parts, strict=True))
    assert_same(measured(token_f1, parts), token_f1(logits, labels))


@pytest.mark.usefixtures("little_room")
@given(SIZES)
def test_outputs_that_are_too_large_are_averaged_by_what_the_metric_is_a_mean_of(sizes):
    parts = sentences(sizes)
    hits = torch.cat([(logits[:, :-1].argmax(-1) == y[:, 1:])[y[:, 1:] != -100] for logits, y in parts])
    assert_same(measured(token_accuracy, parts), hits.double().mean().item())
    firsts = torch.cat([logits[:, 0, 0] for logits, _ in parts])
    assert_same(measured(lambda logits, _: logits[:, 0, 0].mean(), parts), firsts.mean().item())


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("name", ["f1", "hits"])
def test_outputs_that_are_too_large_refuse_a_metric_that_is_no_mean(tmp_path, name):
    model, val = mlp(), batches(*[8] * 10, seed=7)
    with pytest.raises(ValueError, match=f"metric {name} can't be given.*more than the 1.* kB.*is not a mean"):
        fit(model, batches(), val=val, metrics={name: METRICS[name]}, save=tmp_path)
    assert_same(dlnb.load(tmp_path, mlp(seed=5)), model, 0)


@pytest.mark.usefixtures("little_room")
def test_data_that_is_sorted_by_class_does_not_pass_for_a_mean():
    def f1(output, y):
        return f1_score(y, output[:, 0] > 0, zero_division=0)

    parts = [(torch.full((20, 4), label - 0.5), torch.full((20,), label)) for label in [0] * 4 + [1] * 4]
    with pytest.raises(ValueError, match="is not a mean"):
        measured(f1, parts)


def test_images_of_different_sizes_give_a_mean_over_rows_and_refuse_anything_else():
    parts = [(torch.rand(1, size, 5).double(), torch.rand(1, size, 5).double()) for size in (3, 7, 4)]
    assert_same(measured(F.l1_loss, parts), np.mean([F.l1_loss(*part) for part in parts]).item())
    with pytest.raises(ValueError, match="their shapes differ"):
        measured(lambda output, y: F.mse_loss(output, y).sqrt(), parts)


@pytest.mark.parametrize("little", [False, True])
def test_labels_that_are_padded_with_the_losses_own_ignore_index(request, little):
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)

    def accuracy(logits, labels):
        return (logits.argmax(-1) == labels)[labels != 0].double().mean()

    if little:
        request.getfixturevalue("little_room")
    model, val = nn.Linear(3, 3).double(), [(x, y.clamp(0)) for x, y in sentences([(4, 5), (4, 9), (3, 7), (4, 6)])]
    last = fit(model, val, loss=loss, val=val, metrics={"it": accuracy}).history[-1]
    x, y = (torch.cat([each.flatten(0, 1) for each in column]) for column in zip(*val, strict=True))
    assert_same(last["it"], accuracy(model(x), y).item())


class Scored(zoo.Writer):
    def loss(self, logits, labels, attention_mask):
        return {"loss": super().loss(logits, labels, attention_mask), "logits": logits}


def test_a_model_with_its_own_loss_gives_its_joined_outputs():
    model, val = Scored().double(), zoo.texts([(5, 9), (3, 9)], seed=4)
    metrics = {"perplexity": lambda out, _: out["loss"].exp(), "f1": lambda out, y: token_f1(out["logits"], y)}
    last = fit(model, zoo.texts(), loss=None, val=val, metrics=metrics, chunks=2).history[-1]
    together = {name: torch.cat([batch[name] for batch in val]) for name in val[0]}
    with torch.no_grad():
        expected = {name: float(metric(model(**together), together["labels"])) for name, metric in metrics.items()}
    assert_same({name: last[name] for name in metrics}, expected)


def test_targets_that_are_lists_are_joined_too():
    val, seen = [(x, {"y": y, "names": [f"{len(x)}"] * len(x)}) for x, y in batches(2, 3)], []
    metrics = {"look": lambda output, target: seen.append((len(output), target["names"])) or 0}
    fit(nn.Linear(6, 4).double(), val, loss=lambda out, t: F.cross_entropy(out, t["y"]), val=val, metrics=metrics)
    assert seen == [(5, ["2", "2", "3", "3", "3"])]
