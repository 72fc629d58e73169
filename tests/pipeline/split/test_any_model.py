"""Models that are no Sequential train as in the plain loop: by their own forward, or in processes by a trace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.core.errors import Notice
from dlnb.pipeline.split.export import trace
from tests.support import zoo
from tests.support.plain import (
    LAYOUTS,
    assert_same,
    assert_trains_like_the_plain_loop,
    batches,
    both_engines,
    fit,
    mlp,
    sgd,
)


def assert_trains_on_its_own_loss(model, data, tolerance=1e-9, **options):
    reference = copy.deepcopy(model)
    run = fit(model, data, loss=None, optimizer=sgd(model), **options)
    assert_same(run.losses, zoo.own_loop(reference, data), tolerance)
    assert_same(model, reference, tolerance)
    return run


@pytest.fixture
def traces(monkeypatch):
    made, record = [], trace.record
    monkeypatch.setattr(trace, "record", lambda *args: (made.append(None), record(*args))[1])
    return made


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "resnet"])
def test_hugging_face_models(name, engine):
    stages, schedule = (2, "1f1b") if (engine == "threads") == (len(name) > 3) else (3, "zero-bubble")
    model, data = zoo.pretrained_kind(name)
    options = {"stages": stages, "schedule": schedule, "chunks": 1 if name == "resnet" else 2, "check": stages == 2}
    # These compute their loss or their norms in float32.
    run = assert_trains_on_its_own_loss(model, data, 2e-6 if name in ("gpt2", "llama", "t5") else 1e-9, **options)
    assert run.plan.stages == stages and all(stage.parameters for stage in run.plan.layers)


@pytest.mark.slow
def test_afterwards_the_model_generates_and_saves_as_before(tmp_path):
    (model, data), prompt = zoo.pretrained_kind("gpt2"), torch.tensor([[3, 4]])
    reference, attributes = copy.deepcopy(model), [set(vars(module)) for module in model.modules()]
    run = fit(model, data, loss=None, optimizer=sgd(model), stages=2, val=data[:1])
    zoo.own_loop(reference, data)
    assert_same(run.history[-1]["val_loss"], reference.eval()(**data[0]).loss.item(), 1e-6)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.lm_head.weight is model.transformer.wte.weight and model.config.use_cache
    assert_same(*(each.eval().generate(prompt, max_new_tokens=5) for each in (model, reference)))
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path, torch_dtype=torch.float64), model, 0)


@pytest.mark.slow
@both_engines
def test_lora_with_a_tokenizers_output(tmp_path):
    import peft
    import transformers

    model, data = zoo.pretrained_kind("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    data = list(map(transformers.BatchEncoding, data))
    assert_trains_on_its_own_loss(model, data, 2e-6, stages=2, chunks=2, recompute="always", save=tmp_path)
    sizes = {file.name.split("-")[0]: file.stat().st_size for file in tmp_path.glob("*.safetensors")}
    assert sizes["weights"] * 5 < sizes["frozen"]


def test_a_tuple_of_inputs_with_torchs_loss_on_the_logits():
    model, data = zoo.pretrained_kind("vit")
    reference = copy.deepcopy(model)
    run = fit(model, [tuple(batch.values()) for batch in data], optimizer=sgd(model), stages=2, chunks=2)
    assert_same(run.losses, zoo.own_loop(reference, data))
    assert_same(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[1:2] + LAYOUTS[4:], ids=lambda layout: layout["schedule"])
@both_engines
def test_a_class_from_a_cell_while_sizes_change(layout):
    data = zoo.texts([(6, 9), (11, 5), (1, 12), (3, 20)])
    assert_trains_on_its_own_loss(zoo.Writer().double(), data, **layout)


def test_one_trace_serves_all_sizes_and_texts_that_the_model_ignores(traces, processes):
    data = zoo.texts([(4 + number, 3 + 2 * number) for number in range(8)])
    data = [batch | {"gain": 0.5, "names": [str(row) for row in batch["input_ids"]]} for batch in data]
    assert_trains_on_its_own_loss(zoo.Writer().double(), data, stages=2, chunks=2)
    assert len(traces) == 1


def test_in_the_kernel_nothing_is_traced_and_a_number_may_keep_changing(traces):
    data = [batch | {"gain": 1 / (number + 1)} for number, batch in enumerate(zoo.texts([(6, 5)] * 5))]
    assert_trains_on_its_own_loss(zoo.Writer().double(), data, stages=3, chunks=3, recompute="always")
    assert traces == []


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 4])
def test_a_unet_with_a_dice_loss_while_sizes_change(stages):
    def dice(logits, mask):
        chance = logits.softmax(1)[:, 1]
        return 1 - 2 * (chance * mask).sum() / (chance.sum() + mask.sum())

    data = [
        (torch.randn(rows, 1, *size).double(), torch.rand(rows, *size) > 0.5)
        for rows, *size in [(6, 8, 8), (5, 13, 10)]
    ]
    run = assert_trains_like_the_plain_loop(
        zoo.UNet().double(), data, dice, stages=stages, chunks=3, recompute="always"
    )
    assert all(stage.parameters for stage in run.plan.layers)


@pytest.mark.filterwarnings("ignore:With 2 chunks")
@both_engines
def test_batchnorm_in_a_trace_is_updated_once_a_step_as_in_one_stage():
    data = [(torch.randn(6, 1, 8, 8).double(), torch.randint(2, (6, 8, 8)))] * 2
    whole, split = copy.deepcopy(model := zoo.UNet(nn.BatchNorm2d).double()), model
    fit(whole, data, optimizer=sgd(whole), stages=1, chunks=2, val=data)
    fit(split, data, optimizer=sgd(split), stages=3, chunks=2, val=data, recompute="always")
    assert_same(split, whole)
    assert split.bottom[1].num_batches_tracked == 2


@pytest.mark.slow
def test_dropout_is_the_same_whether_and_wherever_the_model_is_split():
    model = zoo.Writer(dropout=0.3).double()
    layouts = [{"stages": 1}, {"stages": 2, "recompute": "always"}, {"balance": ["layers.1.mix", "head"]}]
    runs = [fit(copy.deepcopy(model), zoo.texts(), loss=None, seed=3, chunks=2, **layout) for layout in layouts]
    for run in runs[1:]:
        assert_same(run.losses, runs[0].losses)
    assert fit(model, zoo.texts(), loss=None, seed=4, chunks=2).losses != runs[0].losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("balance", "firsts"),
    [
        (["layers.2"], ["embed", "layers.2"]),
        (["embed", "layers", "head"], ["embed", "layers.0", "head"]),
        ("layers.1.mix", ["embed", "layers.1.mix"]),
        ([3, 4], ["embed", "layers.1"]),
    ],
)
def test_balance_by_names(balance, firsts):
    run = assert_trains_on_its_own_loss(zoo.Writer().double(), zoo.texts(), balance=balance, chunks=2)
    assert [stage.first for stage in run.plan.layers] == firsts


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"balance": ["layer.2"]}, "no such module. Did you mean layers.2"),
        ({"balance": ["head", "layers.2"]}, "order of their calls, the layers are embed, places, layers.0"),
        ({"balance": [1, 1]}, "has 7 layers: embed, places"),
        ({"balance": ["head"], "stages": 3}, "`balance` has 2 stages, and `stages` is 3"),
        ({"stages": 30}, "only 15 layers"),
    ],
)
def test_wrong_balances(options, words):
    with pytest.raises(ValueError, match=words):
        dlnb.plan(zoo.Writer(), zoo.texts(), **options)


def test_a_sequential_is_cut_inside_a_layer_when_asked():
    def nested():
        return nn.Sequential(mlp(outputs=6), mlp())

    assert assert_trains_like_the_plain_loop(nested(), batches(), balance=["0.4"], chunks=2).plan.stages == 2
    assert assert_trains_like_the_plain_loop(nested(), batches(), stages=4, chunks=2).plan.stages == 4
    assert assert_trains_like_the_plain_loop(mlp(), batches(), balance=["1", "4"]).plan.balance == (1, 3, 1)


class Weighed(zoo.Writer):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss


def by_token(logits, labels, ignored=-100):
    return F.cross_entropy(
        logits.transpose(1, 2), labels.masked_fill(labels == -100, ignored), ignore_index=ignored, reduction="none"
    )


OWN_LOSSES = {
    "shifted tokens": lambda logits, labels, mask: zoo.Writer.loss(None, logits, labels, mask),
    "tokens": lambda logits, labels, mask: by_token(logits, labels).sum() / (labels != -100).sum(),
    "mask": lambda logits, labels, mask: (by_token(logits, labels.clamp(min=0)) * mask).sum() / mask.sum(),
    "both": lambda logits, labels, mask: F.cross_entropy(logits.transpose(1, 2), labels.masked_fill(mask == 0, -100)),
    "rows": lambda logits, labels, mask: (by_token(logits, labels).sum(1) / mask.sum(1)).mean(),
    "sum": lambda logits, labels, mask: by_token(logits, labels).sum() / 50,
}


@pytest.mark.parametrize("labels", ["ignored at the padding", "everywhere"])
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_how_an_own_loss_splits_is_found_though_the_first_batch_has_no_padding(name, labels):
    data = zoo.texts([(8, 6)], padded=False) + zoo.texts([(8, 9), (9, 7)])
    if labels == "everywhere":
        data = [batch | {"labels": batch["input_ids"]} for batch in data]
    assert_trains_on_its_own_loss(Weighed(OWN_LOSSES[name]).double(), data, chunks=3)


@pytest.mark.slow
@both_engines
def test_a_chunk_without_labels_adds_nothing():
    data = zoo.texts([(6, 9)] * 2)
    data[1]["labels"][:2] = -100
    assert_trains_on_its_own_loss(zoo.Writer().double(), data, stages=2, chunks=3)


@pytest.mark.slow
def test_an_own_loss_that_fits_no_rule_needs_loss_count():
    weights = torch.arange(1.0, 21).double() ** 2

    def model():
        return Weighed(lambda logits, labels, _: F.cross_entropy(logits.transpose(1, 2), labels, weights)).double()

    with pytest.raises(ValueError, match="neither a mean.*Give `loss_count`"):
        fit(model(), zoo.texts(), loss=None, chunks=2)
    assert assert_trains_on_its_own_loss(model(), zoo.texts(), stages=2).plan.chunks == 1
    with pytest.raises(ValueError, match="No plan fits.*Give `loss_count`"):
        fit(model(), zoo.texts([(64, 32)]), loss=None, memory="500kB")
    with pytest.raises(ValueError, match="`loss_count` doesn't describe this loss"):
        fit(model(), zoo.texts(), loss=None, chunks=2, loss_count=lambda chunk: len(chunk["labels"]))
    assert assert_trains_on_its_own_loss(model(), zoo.texts()).plan.chunks == 1
    count = lambda chunk: weights[chunk["labels"][chunk["labels"] >= 0]].sum()  # noqa: E731
    assert_trains_on_its_own_loss(model(), zoo.texts(), stages=2, chunks=3, loss_count=count)


def test_a_model_that_returns_no_loss():
    with pytest.raises(ValueError, match="returned no loss"):
        fit(Weighed(lambda logits, *_: logits), zoo.texts(), loss=None)


class Scorer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.loss = mlp(), loss

    def forward(self, x, kind, w):
        return self.loss(self.body(x), kind, w)


LATE_LOSSES = {
    "class weights": lambda out, y, w: F.cross_entropy(out, y, torch.tensor([1, 1, 1, 10.0]).double()),
    "ignored class": lambda out, y, w: F.cross_entropy(out, y, ignore_index=3),
    "two counts": lambda out, y, w: (F.cross_entropy(out, y, ignore_index=3) + F.cross_entropy(-out, y)) / 2,
    "row weights": lambda out, y, w: (F.cross_entropy(out, y, reduction="none") * w).sum() / w.sum(),
    "chosen rows": lambda out, y, w: out.masked_select((w > 0.5)[:, None]).square().mean(),
    "beside a mean": lambda out, y, w: F.cross_entropy(out, y, ignore_index=3) + F.mse_loss(out, 0 * out.detach()),
}


@pytest.mark.parametrize("name", LATE_LOSSES)
@both_engines
def test_an_own_loss_whose_divisor_shows_only_in_a_later_batch(name):
    (x, y), *later = batches(12, 12, 11)
    later[0][1][:4] = 3
    data = [{"x": x, "kind": y % 3, "w": torch.ones(12).double()}]
    data += [{"x": x, "kind": y, "w": torch.rand(len(x)).double()} for x, y in later]
    model = Scorer(LATE_LOSSES[name])
    reference = copy.deepcopy(model)
    with pytest.warns(Notice, match="divides by something other"):
        run = fit(model, data, loss=None, optimizer=sgd(model), stages=2, chunks=3)
    assert_same(run.losses, zoo.own_loop(reference, data))
    assert_same(model, reference)


@pytest.mark.slow
def test_a_causal_mask_in_the_batch_is_passed_whole():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True)

        def forward(self, x, mask):
            return self.body(x, x, tgt_mask=mask, tgt_is_causal=True)[:, -1]

    mask = nn.Transformer.generate_square_subsequent_mask(5).double()
    data = [(torch.randn(8, 5, 4).double(), mask, torch.randint(4, (8,)))] * 2
    assert_trains_like_the_plain_loop(Decoder().double(), data, stages=2, chunks=2)
