"""A checkpoint has all that decides the run's future, and a resume says what it could not bring back."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import dlnb
from dlnb.core.errors import Notice
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.run_state.history import History
from tests.pipeline.checkpoints.test_resume import Augmented
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, sgd


def assert_resumes(folder, stop, build, steps=10):
    """`build` makes a model, its options, and other things to compare, as a notebook does in a new kernel."""

    def train(**more):
        model, options, *others = build()
        run = fit(model, **{"data": batches(), "seed": 1, "chunks": 1, **options, **more})
        return model, run.optimizer, run.losses, *others

    expected = train(steps=steps)
    train(steps=stop, save=folder)
    train(steps=stop + 1, save=folder, resume=True)  # What a resume has restored must be saved again.
    for ours, theirs in zip(train(steps=steps, save=folder, resume=True), expected, strict=True):
        assert_same(ours, theirs, 0)


@both_engines
@pytest.mark.parametrize("stop", [1, 5])
@pytest.mark.parametrize("added", [False, True])
def test_layers_that_a_callback_has_thawed_frozen_or_put_in_eval_mode(tmp_path, stop, added):
    def build():
        model = mlp(nn.BatchNorm1d(8))
        model[0].requires_grad_(False)

        def turn(run, logs):
            if logs["step"] == 2:
                model[0].requires_grad_()
                if added:
                    run.optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.02})
            elif logs["step"] == 4:
                model[2].requires_grad_(False).eval()

        optimizer = "adamw" if added else torch.optim.AdamW(model.parameters())
        return model, {"optimizer": optimizer, "callbacks": [turn], "stages": 2}

    assert_resumes(tmp_path, stop, build)


def test_the_user_can_thaw_a_layer_between_two_parts_of_a_run(tmp_path):
    model = mlp()
    optimizer = sgd(model)
    model[0].requires_grad_(False)
    fit(model, batches(), optimizer=optimizer, save=tmp_path)
    model[0].requires_grad_()
    with pytest.warns(Notice, match="0.weight is trained now"):
        fit(model, batches(), optimizer=optimizer, epochs=2, save=tmp_path, resume=True)
    assert not torch.equal(model[0].weight, mlp()[0].weight)


class Counting(nn.Module):
    """Keeps its state in each of the ways that a state_dict misses."""

    def __init__(self):
        super().__init__()
        self.calls, self.hidden, self.recent, self.rng = 0, None, [], random.Random(1)
        self.schedule, self.count = SimpleNamespace(calls=0), torch.zeros(())
        self.register_buffer("average", torch.zeros(()), persistent=False)

    def forward(self, x):
        # The planner's trials, whose number depends on the machine's speed, don't restore a nested object.
        self.schedule.calls = self.schedule.calls + 2 if self.calls else 2
        self.calls += 1
        self.recent[:] = [*self.recent[-2:], x.mean().item()]
        self.count += 1
        self.average += x.mean().detach()
        earlier, self.hidden = 0 if self.hidden is None else self.hidden, x.detach().mean(0)
        numbers = self.calls + self.schedule.calls + sum(self.recent) + self.count + self.average + self.rng.random()
        return x * (numbers / 10).sin() + earlier


@pytest.mark.parametrize("stop", [2, 6])
def test_a_layers_counters(tmp_path, stop):
    assert_resumes(tmp_path, stop, lambda: (mlp(Counting()), {"stages": 1}))


def test_a_refused_resume_leaves_the_layers_and_the_optimizer_as_they_were(tmp_path):
    def thaw(run, logs):
        if logs["step"] == 1:
            run.optimizer.add_param_group({"params": list(first[0].requires_grad_().parameters())})

    first, model = mlp(Counting()), mlp(Counting())
    for each in (first, model):
        each[0].requires_grad_(False)
    fit(first, batches(), optimizer=sgd(first), steps=2, callbacks=[thaw], save=tmp_path)
    with pytest.raises(ValueError, match="`data` ends after 1"):
        fit(model, batches(11), optimizer=(optimizer := sgd(model)), save=tmp_path, resume=True)
    assert (model[2].calls, model[2].recent, model[0].weight.requires_grad) == (0, [], False)
    assert len(optimizer.param_groups) == 1


class Average:
    def __init__(self, model):
        self.model, self.copy = model, torch.optim.swa_utils.AveragedModel(model)

    def update(self, run, logs):
        self.copy.update_parameters(self.model)
        self.model[0].bias.data += torch.randn(()) / 100

    def state_dict(self):
        return self.copy.state_dict()

    def load_state_dict(self, state):
        self.copy.load_state_dict(state)


@both_engines
def test_a_callbacks_state_and_its_draws(tmp_path):
    def build():
        average = Average(model := mlp())
        return model, {"callbacks": [average.update], "stages": 2}, average.copy

    assert_resumes(tmp_path, 4, build)


def test_a_callback_that_is_left_out_of_a_resume_keeps_its_state(tmp_path):
    average = Average(model := mlp())
    fit(model, batches(), callbacks=[average.update], save=tmp_path)
    with pytest.warns(Notice, match="had the callback Average"):
        fit(mlp(), batches(), epochs=2, save=tmp_path, resume=True)
    later = Average(model := mlp())
    fit(model, batches(), epochs=2, callbacks=[later.update], save=tmp_path, resume=True)
    assert_same(later.copy, average.copy, 0)


def test_a_callback_does_not_count_the_validation_that_only_a_shorter_run_ends_with(tmp_path):
    def build():
        average = Average(model := mlp())
        return model, {"callbacks": [average.update], "val": batches(), "val_every": 5}

    assert_resumes(tmp_path, 2, build)


def test_a_state_that_a_plain_function_keeps_is_named(tmp_path):
    ema = torch.optim.swa_utils.AveragedModel(model := mlp())
    options = {"callbacks": [lambda *_: ema.update_parameters(model)], "save": tmp_path, "resume": True}
    assert "A callback uses ema" in fit(model, batches(), **options)._repr_mimebundle_()["text/html"]
    with pytest.warns(Notice, match="A callback uses ema, whose state is not in the checkpoint"):
        fit(model, batches(), epochs=2, **options)


def test_class_weights_that_a_callback_has_set(tmp_path):
    def build():
        loss, weight = nn.CrossEntropyLoss(), torch.arange(1.0, 5).double()
        reweight = lambda _, logs: logs["step"] == 2 and setattr(loss, "weight", weight)  # noqa: E731
        return mlp(), {"loss": loss, "callbacks": [reweight]}

    assert_resumes(tmp_path, 4, build)


class Masking:
    """Makes its generator for its first batch, as Hugging Face's collator for masked language models does."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(3)
        x, y = torch.utils.data.default_collate(rows)
        return x * (torch.rand(x.shape, generator=self.generator) > 0.3), y


def test_a_generator_that_a_collator_makes_late(tmp_path):
    rows = list(zip(X, Y, strict=True))
    assert_resumes(tmp_path, 5, lambda: (mlp(), {"data": DataLoader(rows, 5, collate_fn=Masking())}))


X, Y = batches(20)[0]


class Curriculum:
    """Its state is what the epochs so far, and a callback, have made of it."""

    def __init__(self):
        self.order, self.scale = list(range(20)), 1.0

    def __iter__(self):
        random.shuffle(self.order)
        return ((X[self.order[n : n + 5]] * self.scale, Y[self.order[n : n + 5]]) for n in range(0, 20, 5))


class SavedCurriculum(Curriculum):
    def state_dict(self):
        return {"order": self.order, "scale": self.scale}

    def load_state_dict(self, state):
        self.order, self.scale = state["order"], state["scale"]


class Positioned(IterableDataset):
    """Its state is a position, and one at the end of an epoch leaves that epoch empty, as in a streaming dataset."""

    def __init__(self):
        self.read = self.skipped = self.epochs = 0

    def __iter__(self):
        self.read, self.skipped = self.skipped, 0
        self.epochs += not self.read
        while self.read < 20:
            self.read += 1
            yield X[(self.read + self.epochs) % 20], Y[self.read - 1]

    def state_dict(self):
        return {"read": self.read, "epochs": self.epochs}

    def load_state_dict(self, state):
        self.skipped, self.epochs = state["read"], state["epochs"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 4, 6, 8])
@pytest.mark.parametrize("kind", ["curriculum", "position", "torchdata"])
def test_data_that_has_a_state_dict(tmp_path, kind, stop):
    def build():
        if kind == "torchdata":
            torch.manual_seed(0)  # Its sampler takes a seed when it is made.
            loaders = pytest.importorskip("torchdata.stateful_dataloader")
            return mlp(), {"data": loaders.StatefulDataLoader(Augmented(), 6, shuffle=True)}
        return mlp(), {"data": SavedCurriculum() if kind == "curriculum" else DataLoader(Positioned(), 5)}

    assert_resumes(tmp_path, stop, build, steps=14)


@pytest.mark.filterwarnings("ignore:The data is not that")
def test_data_that_a_callback_changed_in_the_middle_of_an_epoch(tmp_path):
    def build():
        data = SavedCurriculum()
        harder = lambda _, logs: setattr(data, "scale", data.scale + (logs["step"] == 5))  # noqa: E731
        return mlp(), {"data": data, "callbacks": [harder]}

    assert_resumes(tmp_path, 6, build)


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.epoch += 1
        return iter(batches(5, 5, 5, 5, seed=self.epoch))


def shuffled_by_a_callback():
    data = batches(5, 5, 5, 5)
    return {"data": data, "callbacks": [lambda _, logs: logs["step"] == 4 and data.reverse()]}


UNRESTORABLE = {
    "in place": lambda: {"data": Curriculum()},
    "a counter": lambda: {"data": CountsEpochs()},
    "by a callback": shuffled_by_a_callback,
    "persistent workers": lambda: {"data": DataLoader(Augmented(), 6, num_workers=1, persistent_workers=True)},
}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [4, 6, 8])
@pytest.mark.parametrize("kind", UNRESTORABLE)
def test_data_that_cannot_be_brought_to_its_position_is_noticed(tmp_path, kind, stop):
    ending = {"steps": stop} if stop % 4 else {"epochs": stop // 4}
    fit(mlp(), **UNRESTORABLE[kind](), **ending, seed=1, save=tmp_path)
    with pytest.warns(Notice, match="The data is not that of the saved run"):
        fit(mlp(), **UNRESTORABLE[kind](), steps=10, save=tmp_path, resume=True)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(4).double())

    def forward(self, output, target):
        return F.cross_entropy(output @ self.mix, target)


@both_engines
def test_best_covers_the_weights_of_the_loss(tmp_path):
    ((x, y),) = val = batches(30, seed=7)
    options = {"val": val, "best": "min:val_loss", "lr": 0.1, "epochs": 5, "save": tmp_path, "resume": True}
    for model, loss in [(mlp(), Head()), (mlp(seed=5), Head())]:
        scores = [record["val_loss"] for record in fit(model, batches(), loss=loss, **options).history[2::3]]
        assert scores[-1] > min(scores)
        assert_same(loss(model(x), y).item(), min(scores))
    assert_same(dlnb.load(tmp_path, mlp(seed=6)), model, 0)


class MeanTeacher(nn.Module):
    def __init__(self, start=1):
        super().__init__()
        self.student, self.teacher, self.start = mlp(), mlp().requires_grad_(False), start
        self.unused = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, x):
        return self.student(x) if self.training else self.teacher(x)

    def follow(self, _, logs):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3 * (logs["step"] >= self.start))


@both_engines
def test_best_covers_frozen_weights_that_change(tmp_path):
    ((x, y),) = val = batches(30, seed=7)
    options = {"val": val, "best": "min:val_loss", "lr": 0.1, "stages": 1, "save": tmp_path, "resume": True}
    for epochs in (4, 5):
        run = fit(model := MeanTeacher(), batches(), callbacks=[model.follow], epochs=epochs, **options)
        scores = [record["val_loss"] for record in run.history[2::3]]
        assert scores[-1] > min(scores)
        assert_same(F.cross_entropy(model.teacher(x), y).item(), min(scores))
        assert_same(dlnb.load(tmp_path, MeanTeacher()), model, 0)
    saved = CheckpointFolder(tmp_path).read()
    assert "unused.weight" not in saved["best_weights"] and not saved["callbacks"]["states"]


def test_a_frozen_weight_that_first_changes_after_the_best_step_is_named():
    options = {"val": batches(30, seed=7), "best": "min:val_loss", "lr": 0.1, "epochs": 5, "stages": 1}
    with pytest.warns(Notice, match="teacher.0.weight does not have its value of step 3"):
        fit(model := MeanTeacher(start=7), batches(), callbacks=[model.follow], **options)


def quantized(bits, seed):
    layers = pytest.importorskip("bitsandbytes").nn
    torch.manual_seed(seed)
    base = layers.Linear4bit(64, 64, quant_type="nf4") if bits == 4 else layers.Linear8bitLt(64, 64, True, False)
    return nn.Sequential(nn.Linear(6, 64), base.to("cpu").requires_grad_(False), nn.Linear(64, 128), nn.Linear(128, 4))


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_and_an_8_bit_optimizer_resume_and_load(tmp_path, bits):
    data = [(x.float(), y) for x, y in batches()]

    def train(seed, **options):
        model, optimizer = quantized(bits, seed), pytest.importorskip("bitsandbytes").optim.AdamW8bit
        options |= {"optimizer": optimizer, "val": data, "best": "max:val_loss", "stages": 1, "chunks": 1}
        return model, fit(model, data, **options)

    unbroken, expected = train(1, epochs=3)
    train(1, epochs=2, save=tmp_path)
    resumed, run = train(2, epochs=3, save=tmp_path, resume=True)
    assert run.losses == expected.losses
    assert_same(resumed, unbroken, 0)
    assert_same(run.optimizer, expected.optimizer, 0)
    assert torch.uint8 in [state["state1"].dtype for state in run.optimizer.state.values()]
    (other := quantized(bits, 3))(data[0][0])
    assert_same(dlnb.load(tmp_path, other)(data[0][0]), unbroken(data[0][0]), 0)
    assert not [key for key in CheckpointFolder(tmp_path).read()["best_weights"] if key.startswith("1.")]


class WritesMore(nn.Identity):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "scale"] = torch.ones(1)


class Forgets(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"state": {}})


@pytest.mark.parametrize(
    ("middle", "optimizer", "words", "steps"),
    [(WritesMore(), "adam", "the model refuses.*2.scale", 0), (nn.Identity(), Forgets, "Forgets refuses", 1)],
)
def test_a_checkpoint_that_could_not_be_loaded_is_refused_at_once(tmp_path, middle, optimizer, words, steps):
    heard = []
    with pytest.raises(TypeError, match=f"could not be loaded again, since {words}"):
        prepare = lambda batch: heard.append(1) or batch  # noqa: E731
        fit(mlp(middle), batches(), optimizer=optimizer, prepare=prepare, epochs=9, save=tmp_path)
    assert len(heard) == steps


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_that_has_lost_its_manifest_is_refused_and_kept(tmp_path, resume):
    fit(mlp(), batches(), save=tmp_path)
    (tmp_path / "checkpoint.json").unlink()
    before = sorted(tmp_path.glob("*.safetensors"))
    with pytest.raises(ValueError, match="but not its checkpoint.json"):
        fit(mlp(), batches(), save=tmp_path, resume=resume)
    with pytest.raises(ValueError, match="but not its checkpoint.json"):
        dlnb.load(tmp_path, mlp())
    assert sorted(tmp_path.glob("*.safetensors")) == before != []


def test_a_kill_during_the_first_save_does_not_block_the_folder(tmp_path, monkeypatch):
    def killed(*_):
        shutil.copytree(tmp_path / "run", tmp_path / "left")
        raise OSError

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("dlnb.core.files.write_document", killed)
        fit(mlp(), batches(), save=tmp_path / "run")
    assert list((tmp_path / "left").glob("weights-*"))
    fit(model := mlp(), batches(), save=tmp_path / "left", resume=True)
    assert_same(dlnb.load(tmp_path / "left", mlp(seed=5)), model, 0)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_resume_that_would_replace_unsaved_training_is_refused(tmp_path, by_hand):
    model, line = mlp(), {"save": tmp_path, "resume": True}
    fit(model, batches(), **line)
    fit(model, batches(), **line)
    model[0].weight.data.mul_(2) if by_hand else fit(model, batches())
    trained = [weight.clone() for weight in model.parameters()]
    with pytest.raises(ValueError, match="have changed since the checkpoint.*dlnb.load"):
        fit(model, batches(), **line)
    assert_same(list(model.parameters()), trained, 0)
    assert fit(dlnb.load(tmp_path, model), batches(), epochs=2, **line).status == "finished"


def test_run_all_works_in_a_new_kernel_and_training_that_is_saved_elsewhere_is_named(tmp_path):
    def run_all():
        fit(model := mlp(), batches(), lr=0.1)
        for name in ("first", "second"):
            fit(model, batches(), save=tmp_path / name, resume=True)
        return model

    assert_same(run_all(), model := run_all(), 0)
    with pytest.warns(Notice, match="later training.*saved in .*second"):
        fit(model, batches(), save=tmp_path / "first", resume=True)


@pytest.mark.slow
def test_a_save_does_not_write_the_earlier_history_again(tmp_path):
    fit(mlp(), batches(), save=tmp_path)
    folder = CheckpointFolder(tmp_path)
    state, sizes, written = folder.read(), {}, []
    history = state["history"]
    while history.step < 5000:
        for _ in range(50):
            history.add(1, 0.5, 0.1)
            history.validations[history.step] = {"val_loss": 0.25, "val_accuracy": 1.0}
        folder.write(state | {"step": history.step})
        sizes |= {file.name: file.stat().st_size for file in tmp_path.glob("*.safetensors")}
        sizes[history.step] = (tmp_path / "checkpoint.json").stat().st_size
        written.append(sum(sizes.values()))
    assert written[-1] < 12 * written[9]  # For ten times the steps. Writing it all each time takes over 30 times.
    assert CheckpointFolder(tmp_path).read()["history"] == history


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 150), st.sampled_from([None, "a", "b"])), min_size=1, max_size=6))
def test_any_history_reads_the_same_after_each_save(tmp_path_factory, saves):
    path = tmp_path_factory.mktemp("run")
    fit(mlp(), batches(1), save=path, stages=1)
    state, history = CheckpointFolder(path).read(), History()
    for steps, measure in saves:
        if measure and history.step:  # The step that was saved last may be validated after that.
            history.validations[history.step] = {measure: history.step / 7}
        for _ in range(steps):
            history.add(history.step // 9, history.step / 3, 1 / (1 + history.step))
        (folder := CheckpointFolder(path)).read()
        folder.write(state | {"step": history.step, "history": history})
        assert CheckpointFolder(path).read()["history"] == history
        named = [
            entry["file"]
            for entry in json.loads((path / "checkpoint.json").read_text()).values()
            if type(entry) is dict
        ]
        assert sorted(named) == sorted(file.name for file in path.glob("*.safetensors"))
