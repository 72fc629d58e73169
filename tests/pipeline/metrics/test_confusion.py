import re

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn

import dlnb


def shown(model, data, loss):
    """The rows of the matrix in the run's display, with its header first, and the caption."""
    run = dlnb.fit(model, data, loss=loss, val=data, progress=False, stages=1, chunks=1)
    html = run._repr_mimebundle_()["text/html"].partition("dlnb-matrix")[2]
    rows = [re.findall(r"<t[dh][^>]*>([^<]*)", row) for row in html.split("<tr")[1:]]
    return [[cell.replace("·", "0") for cell in row] for row in rows], html


def cells(rows):
    return [list(map(int, row[1:-1])) for row in rows[1:]]


@pytest.mark.parametrize("ignored", [-100, 255, 0])
def test_a_segmenters_matrix_leaves_out_ignored_targets(ignored):
    model, x, y = nn.Sequential(nn.Conv2d(2, 4, 1)), torch.randn(6, 2, 5, 5), torch.randint(3, (6, 5, 5))
    y[:, 0] = ignored
    rows, _ = shown(model, list(zip(x.split(4), y.split(4), strict=True)), nn.CrossEntropyLoss(ignore_index=ignored))
    wanted = confusion_matrix(y[y != ignored], model(x).argmax(1)[y != ignored], labels=range(4))
    assert cells(rows) == wanted.tolist()
    assert [row[-1] for row in rows[2::2]] == [f"{wanted[1, 1] / wanted[1].sum():.0%}", ""]


def test_soft_targets_and_a_binary_classifier():
    model, x, y = nn.Sequential(nn.Linear(3, 3)), torch.randn(50, 3), torch.rand(50, 3).softmax(1)
    assert (
        cells(shown(model, [(x, y)], "cross_entropy")[0]) == confusion_matrix(y.argmax(1), model(x).argmax(1)).tolist()
    )
    model, y = nn.Sequential(nn.Linear(3, 1)), torch.rand(50, 1).round()
    assert cells(shown(model, [(x, y)], "bce_with_logits")[0]) == confusion_matrix(y, model(x) > 0).tolist()


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: nn.functional.cross_entropy(output, target - 1),
        lambda output, target: nn.functional.nll_loss(output.log_softmax(1), target - 1),
    ],
)
def test_labels_that_the_loss_renumbers(loss):
    model, x, y = nn.Sequential(nn.Linear(3, 3)), torch.randn(50, 3), torch.randint(1, 3, (50,))
    found = cells(shown(model, [(x, y)], loss)[0])
    assert found == confusion_matrix(y - 1, model(x).argmax(1), labels=range(3)).tolist()


def test_of_many_classes_the_most_confused_are_shown():
    model, x, y = nn.Sequential(nn.Linear(3, 100)), torch.randn(3000, 3), torch.randint(100, (3000,))
    rows, html = shown(model, [(x, y)], "cross_entropy")
    whole, classes = confusion_matrix(y, model(x).argmax(1)), list(map(int, rows[0][1:-1]))
    assert "12 most confused of 100 classes" in html and cells(rows) == whole[np.ix_(classes, classes)].tolist()
    mixed = np.triu(whole + whole.T, 1)
    assert mixed[np.ix_(classes, classes)].max() == mixed.max()


@pytest.mark.parametrize(
    ("outputs", "target", "loss"),
    [
        (3, torch.ones(8, 3), "mse"),
        (3, torch.ones(8, 3), "bce_with_logits"),
        (2000, torch.ones(8, dtype=torch.long), "cross_entropy"),
        (3, torch.full((8,), 7), lambda output, target: -output.log_softmax(1).gather(1, target[:, None] - 6).mean()),
    ],
    ids=["regression", "several labels", "a vocabulary", "labels that are no classes"],
)
def test_there_is_none_for(outputs, target, loss):
    assert shown(nn.Sequential(nn.Linear(3, outputs)), [(torch.randn(8, 3), target)], loss)[0] == []
