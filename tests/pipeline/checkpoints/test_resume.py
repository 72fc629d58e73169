"""A run that is stopped and resumed equals the unbroken run."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

from dlnb.core.errors import Notice
from tests.support.plain import assert_same, batches, fit, mlp, plain_loop, sgd

ROWS = batches(23)[0]


class Augmented(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        noise = torch.randn(()) + random.random() + np.random.rand()
        return ROWS[0][index] + noise / 10, ROWS[1][index]


class OwnNoise(Augmented):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __getitem__(self, index):
        return ROWS[0][index] + self.rng.random(), ROWS[1][index]


SOURCES = {
    "arrays": lambda: {"data": ROWS, "batch_size": 5},
    "dataset": lambda: {"data": Augmented(), "batch_size": 5},
    "loader": lambda: {"data": DataLoader(Augmented(), 5, shuffle=True)},
    "own generator": lambda: {
        "data": DataLoader(Augmented(), 5, shuffle=True, generator=torch.Generator().manual_seed(4))
    },
    "workers": lambda: {"data": DataLoader(Augmented(), 5, shuffle=True, num_workers=1)},
    "persistent workers": lambda: {
        "data": DataLoader(TensorDataset(*ROWS), 5, shuffle=True, num_workers=1, persistent_workers=True)
    },
    "joined datasets": lambda: {"data": DataLoader(ConcatDataset([OwnNoise()]), 5, shuffle=True)},
    "prepare": lambda: {"data": batches(5, 5, 5, 5, 3), "prepare": lambda b: (b[0] + torch.randn(()), b[1])},
}
SCHEDULERS = {
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 9, 11]),
    "numpy lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=14),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 6)], [8]
    ),
}


def assert_resumes(folder, stop, source=SOURCES["arrays"], later=None, **options):
    """Thirteen steps at once, against `stop` steps and then the rest on a model with other weights."""

    def train(model, steps, state, **more):
        torch.manual_seed(state), random.seed(state), np.random.seed(state)
        return fit(model, **source(), steps=steps, **{"stages": 2, "val": batches(7), **options, **more})

    unbroken, resumed = mlp(nn.Dropout(0.3)), mlp(nn.Dropout(0.3), seed=9)
    expected = train(unbroken, 13, 0, chunks=2)
    train(mlp(nn.Dropout(0.3)), stop, 0, chunks=2, save=folder)
    run = train(resumed, 13, 1, save=folder, resume=True, **{"seed": None, **(later or {})})
    assert run.losses == expected.losses
    assert_same(resumed, unbroken, 0)
    assert_same(run.optimizer, expected.optimizer, 0)
    # The first part also validated at its own end.
    assert all(theirs.items() <= ours.items() for ours, theirs in zip(run.history, expected.history, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 5, 7])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("source", SOURCES)
def test_in_the_middle_and_at_the_end_of_a_shuffled_epoch(tmp_path, source, seed, stop):
    assert_resumes(tmp_path, stop, SOURCES[source], seed=seed)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    stop=st.integers(1, 13),
    later=st.fixed_dictionaries(
        {
            "stages": st.integers(1, 5),
            "schedule": st.sampled_from(["gpipe", "1f1b"]),
            "recompute": st.sampled_from(["always", "except_last", "never"]),
        }
    ),
    lr_every=st.sampled_from(["step", "epoch", "val"]),
    val_every=st.sampled_from(["epoch", 2, 5]),
)
def test_at_any_step_and_under_any_other_split(tmp_path_factory, stop, later, lr_every, val_every):
    scheduler = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8)  # noqa: E731
    folder = tmp_path_factory.mktemp("run")
    assert_resumes(folder, stop, later=later, lr_scheduler=scheduler, lr_every=lr_every, val_every=val_every)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(tmp_path, name):
    assert_resumes(tmp_path, 7, lr_scheduler=SCHEDULERS[name])


def test_a_scheduler_that_follows_validation(tmp_path):
    scheduler = lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)  # noqa: E731
    assert_resumes(tmp_path, 7, lr_scheduler=scheduler, lr_every="val", val_every=2)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rmsprop", "nadam", "asgd", "rprop", "adafactor"])
def test_optimizers(tmp_path, optimizer):
    assert_resumes(tmp_path, 7, optimizer=optimizer)


def test_a_loss_that_draws_from_numpy(tmp_path):
    assert_resumes(tmp_path, 7, loss=lambda output, y: nn.functional.cross_entropy(output, y) * np.random.rand())


def test_a_longer_schedule_is_said_to_be_ignored(tmp_path):
    fit(mlp(), batches(), lr_scheduler=lambda opt: lr_scheduler.CosineAnnealingLR(opt, 3), save=tmp_path)
    with pytest.warns(Notice, match="T_max of the scheduler is 3, not 6"):
        fit(mlp(), batches(), lr_scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, 6), save=tmp_path, resume=True)


def test_a_resumed_run_equals_the_plain_loop_with_tied_weights_and_buffers(tmp_path):
    def tied(seed):
        model = mlp(nn.Linear(8, 8), nn.BatchNorm1d(8), seed=seed)
        model[2].weight, model[2].bias = model[4].weight, model[4].bias
        return model

    reference, resumed, data = tied(1), tied(2), batches()
    losses = plain_loop(reference, data, nn.CrossEntropyLoss(), sgd(reference), epochs=3)
    first = tied(1)
    fit(first, data, optimizer=sgd(first), steps=4, stages=2, save=tmp_path)
    run = fit(resumed, data, optimizer=sgd(resumed), epochs=3, balance=[3, 1, 3], save=tmp_path, resume=True)
    assert_same(run.losses, losses)
    assert_same(resumed, reference)
    assert resumed[2].weight is resumed[4].weight


def test_optimizer_state_follows_the_names_and_not_the_order(tmp_path):
    reference, first, resumed = mlp(), mlp(), mlp(seed=5)
    plain_loop(reference, batches(), nn.CrossEntropyLoss(), torch.optim.Adam(reference.parameters()), epochs=2)
    fit(first, batches(), optimizer=torch.optim.Adam(first.parameters()), save=tmp_path)
    backwards = torch.optim.Adam([*resumed.parameters()][::-1])
    fit(resumed, batches(), optimizer=backwards, epochs=2, save=tmp_path, resume=True)
    assert_same(resumed, reference)


def test_a_generator_is_read_from_its_start(tmp_path):
    data, reference, resumed = batches(*[5] * 8), mlp(), mlp(seed=5)
    plain_loop(reference, data, nn.CrossEntropyLoss(), torch.optim.AdamW(reference.parameters()))
    fit(mlp(), iter(data), steps=3, save=tmp_path)
    fit(resumed, iter(data), save=tmp_path, resume=True)
    assert_same(resumed, reference)


def test_resuming_a_finished_run_loads_it_and_trains_nothing(tmp_path):
    trained, fresh = mlp(), mlp(seed=5)
    first = fit(trained, batches(), epochs=2, save=tmp_path)
    again = fit(fresh, batches(), epochs=2, save=tmp_path, resume=True)
    assert (again.status, again.history) == ("finished", first.history)
    assert_same(fresh, trained, 0)


def test_resume_without_a_checkpoint_starts_at_the_beginning(tmp_path, capsys):
    run = fit(mlp(), batches(), save=tmp_path / "new", resume=True, progress=True, chunks=1)
    assert run.losses == fit(mlp(), batches(), chunks=1).losses
    assert "no checkpoint to resume from" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": batches(seed=8)}, "data is not that of the saved run"),
        ({"lr": 0.5}, "lr is 0.001, not 0.5"),
        ({"optimizer": lambda weights: torch.optim.AdamW(weights, weight_decay=1)}, "weight_decay is 0.01, not 1"),
        ({"chunks": 3}, "trained with 2 chunks and this run has 3"),
    ],
)
@pytest.mark.parametrize("stop", [2, 3])
def test_what_a_resume_changes_or_ignores_is_said(tmp_path, change, words, stop):
    fit(mlp(), batches(), steps=stop, chunks=2, save=tmp_path)
    with pytest.warns(Notice, match=words):
        fit(mlp(), **{"data": batches(), **change}, save=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": mlp(outputs=5)}, r"4.weight has the shape \(4, 8\) there, and has the shape \(5, 8\) here"),
        ({"model": mlp(nn.ReLU())}, "3.weight is missing there"),
        ({"model": mlp()[:3]}, r"4.weight has the shape \(4, 8\) there, and is missing here"),
        ({"optimizer": "sgd"}, "optimizer is AdamW, and this run's is SGD"),
        ({"optimizer": lambda weights: torch.optim.AdamW(weights[1:])}, "whether group 1 has 0.weight"),
        ({"lr_scheduler": lr_scheduler.LinearLR}, "has no scheduler, and this run has LinearLR"),
        ({"seed": 2}, "seed is 1, and `seed` is 2"),
        ({"data": batches(11)}, "2 batches into its epoch, but `data` ends after 1"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(tmp_path, change, words):
    fit(mlp(), batches(), steps=2, seed=1, save=tmp_path)
    call = {"model": mlp(), "data": batches(), **change}
    weights = {name: weight.clone() for name, weight in call["model"].state_dict().items()}
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=words):
        fit(**call, save=tmp_path, resume=True)
    assert_same(call["model"].state_dict(), weights, 0)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
