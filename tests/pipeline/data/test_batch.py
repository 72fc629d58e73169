"""A batch that the plain loop takes trains, and one that can't be cut into rows is not cut."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import zoo
from tests.support.plain import assert_same, assert_trains_like_the_plain_loop, batches, both_engines, fit, mlp, sgd

GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR).double()


def below(limit, *shape):
    return torch.randint(limit, shape, generator=GENERATOR)


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.rnn, self.body, self.run = nn.GRU(6, 6).double(), mlp(), forward

    def forward(self, *inputs):
        return self.run(self, *inputs)


def on_edges(model, x, edges):
    return model.body(x.index_add(0, edges[1], x[edges[0]]))


def on_graphs(model, x, edges, owner):
    return x.new_zeros(3, 4).index_add(0, owner, on_edges(model, x, edges))


def on_images(model, images):
    return torch.stack([model.body(image.flatten(1)[:, :6]).mean(0) for image in images])


def on_texts(model, texts):
    return model.body(torch.tensor([[ord(letter) / 99 for letter in text] for text in texts]).double())


def of_listed(output, targets):
    return F.cross_entropy(output, torch.cat([each["labels"][:1] for each in targets]))


def images(count):
    pictures = [normal(3, 4 + number, 5) for number in range(count)]
    return pictures, [{"labels": below(4, 1 + number)} for number in range(count)]


KINDS = {
    "time first": (lambda model, x: model.body(model.rnn(x)[0][-1]), lambda: (normal(9, 5, 6), below(4, 5))),
    "flattened targets": (lambda model, x: model.body(x).flatten(0, 1), lambda: (normal(8, 3, 6), below(4, 24))),
    "nodes": (on_edges, lambda: (normal(9, 6), below(9, 2, 20), below(4, 9))),
    "graphs": (on_graphs, lambda: (normal(9, 6), below(9, 2, 20), below(3, 9), below(4, 3))),
    "adjacency": (
        lambda model, x, adjacency: model.body(adjacency @ x),
        lambda: (normal(9, 6), normal(9, 9).relu().to_sparse(), below(4, 9)),
    ),
    "images": (on_images, lambda: images(5), of_listed),
    "texts": (on_texts, lambda: (["abcdef", "uvwxyz"], [1, 2]), lambda out, y: F.cross_entropy(out, torch.tensor(y))),
}


@pytest.mark.parametrize(
    ("kind", "stages"),
    [(kind, 1) for kind in KINDS]
    + [pytest.param(kind, 2, marks=pytest.mark.slow) for kind in KINDS if kind not in ("texts", "adjacency")],
)
def test_batches_whose_first_dimension_is_not_the_rows(kind, stages):
    forward, make, loss = (*KINDS[kind], F.cross_entropy)[:3]
    model, data = Model(forward), [make(), make()]
    reference, losses = copy.deepcopy(model), []
    optimizer = sgd(reference)
    for *inputs, target in data:
        optimizer.zero_grad()
        (value := loss(reference(*inputs), target)).backward()
        optimizer.step()
        losses.append(value.item())
    run = fit(model, data, loss=loss, optimizer=sgd(model), val=data[:1], stages=stages)
    assert run.plan.chunks == 1
    assert_same(run.losses, losses)
    assert_same(model, reference)
    assert_same(run.history[-1]["val_loss"], loss(reference(*data[0][:-1]), data[0][-1]).item())
    with pytest.raises(ValueError, match="can't be cut into chunks: the first dimension"):
        fit(model, data, loss=loss, chunks=2)


def test_the_validation_loss_weights_lists_of_images_by_their_length():
    model, val = Model(on_images), [images(5), images(2)]
    run = fit(model, val[:1], loss=of_listed, val=val)
    losses = [of_listed(model(pictures), targets).item() for pictures, targets in val]
    assert_same(run.history[-1]["val_loss"], (5 * losses[0] + 2 * losses[1]) / 7)


@pytest.mark.parametrize("name", ["data", "val"])
def test_a_target_that_is_too_short_fails_before_any_update(name):
    (x, y), model = batches(11)[0], mlp()
    with pytest.raises(ValueError, match=r"batch_size \(11\) to match target batch_size \(9\)"):
        fit(**{"model": model, "data": batches(), name: [(x, y[:9])]})
    assert_same(model, mlp(), 0)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(4, 6).double(), mlp()

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.body(self.embed(input_ids)).flatten(0, 1), labels.flatten())


@both_engines
@pytest.mark.parametrize("chunks", [1, 2])
def test_labels_that_are_the_input_ids(chunks):
    model, data = Language(), [{"input_ids": ids, "labels": ids} for ids in below(4, 2, 8, 5)]
    reference = copy.deepcopy(model)
    run = fit(model, data, loss=None, optimizer=sgd(model), stages=2, chunks=chunks)
    assert_same(run.losses, zoo.own_loop(reference, data))
    assert_same(model, reference)


def test_a_tensor_of_two_rows_that_all_chunks_share():
    model = Model(lambda model, x, pairs: model.body(x) * x[:, pairs[0]] * x[:, pairs[1]])
    assert_trains_like_the_plain_loop(model, [(normal(16, 6), below(6, 2, 4), below(4, 16))], chunks=2)
