"""Each trainer runs with `dlnb.pipelined` and without it. Every weight and the logged losses must agree."""

import copy
import importlib
import itertools
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from tests.support.offloading import Deep, adamw
from tests.support.own_loops import ON_A_GPU, assert_runs_like_the_plain_cell, options_for
from tests.support.plain import assert_same, batches

pytestmark = pytest.mark.slow
hf, accelerate, datasets, lightning, peft, trl = map(
    importlib.import_module, ["transformers", "accelerate", "datasets", "lightning", "peft", "trl"]
)
WORDS = ["[PAD]", "[UNK]", "[EOS]", *"abcdefghijklmnopqrstuvwxyz"]
TIGHT = "1400kB"
EVERYWHERE = ["ample", "offloaded", "two stages", "two fakes", *ON_A_GPU]
USER = {"device": "cpu"}  # Where the cell trains without dlnb.
_folders = itertools.count()
# Colab's transformers has only the older name.
CHECKPOINTING = (
    f"{'activation' if hasattr(hf.TrainingArguments, 'activation_checkpointing') else 'gradient'}_checkpointing"
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 32)  # Its buffer would outweigh these models.


@pytest.fixture(params=EVERYWHERE)
def where(request):
    return request.param


@pytest.fixture
def place(where, monkeypatch):
    monkeypatch.setitem(USER, "device", "cuda" if "cuda" in where else "cpu")
    return options_for(where, TIGHT, monkeypatch)


def with_memory(place, memory):
    return place | ({"memory": memory} if "memory" in place else {})


def has_fakes(place):
    return "cpu:0" in place["devices"]


@cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]", eos_token="[EOS]")


def texts(count, seed=0):
    noise = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=noise).tolist()
    return [" ".join(WORDS[n] for n in torch.randint(3, 29, (length,), generator=noise)) for length in lengths]


def llama(dropout=0.0):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}
    options = {"attention_dropout": dropout, "tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), **sizes, **options))


def arguments(kind=None, **options):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 3} | options
    defaults = {"save_strategy": "no", "logging_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-3, "bf16": False}
    quiet = {"use_cpu": USER["device"] == "cpu", "report_to": [], "disable_tqdm": True}
    return (kind or hf.TrainingArguments)(f"run{next(_folders)}", **defaults | quiet | options)


def logged(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch")
    return [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]


def language_trainer(model, count=20, **options):
    rows = [{"input_ids": tokenizer()(text)["input_ids"]} for text in texts(count)]
    collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return hf.Trainer(model, arguments(**options), collate, train_dataset=rows, eval_dataset=rows[:5])


def test_the_trainer_trains_evaluates_saves_and_resumes(place):
    def cell(model):
        saving = {} if has_fakes(place) else {"save_strategy": "steps", "save_steps": 2}
        trainer = language_trainer(model, max_steps=4, eval_strategy="steps", eval_steps=2, **saving)
        trainer.train()
        cell.logs = found = logged(trainer)
        if saving:
            again = language_trainer(model, max_steps=4)
            again.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-2")
            found = found + logged(again)
        return found, trainer.predict(trainer.eval_dataset).predictions

    run, text = assert_runs_like_the_plain_cell(lambda: llama(0.0 if has_fakes(place) else 0.2), cell, 2e-5, **place)
    assert run.losses[:4] == pytest.approx([entry["loss"] for entry in cell.logs if "loss" in entry], abs=1e-4)
    assert bool(run.plan.offload) == ("memory" in place) and "take turns" not in text


@pytest.mark.parametrize("where", [*EVERYWHERE, "offloaded from fakes"])
def test_a_trainer_from_an_earlier_cell_with_checkpointing_and_bf16(place):
    trainers = {}

    def build():
        model = llama(0.0 if has_fakes(place) else 0.2)
        trainers[model] = language_trainer(model, bf16=not has_fakes(place), **{CHECKPOINTING: True})
        return model

    def cell(model):
        trainers[model].train()
        return logged(trainers[model])

    assert "Check passed" in assert_runs_like_the_plain_cell(build, cell, 1e-4, check=True, **place)[1]


@pytest.mark.parametrize("options", [{}, {"dataloader_drop_last": True}], ids=["micro-batches", "whole batches"])
def test_several_gpus_give_no_data_parallel_and_the_same_updates(options, monkeypatch):
    """The oracle has DataParallel's rows in one batch."""
    options |= {"max_steps": -1, "num_train_epochs": 2, "count": 27}
    torch.manual_seed(0)
    plain = language_trainer(expected := llama(), per_device_train_batch_size=4, **options)
    plain.train()
    torch.manual_seed(0)
    trainer = language_trainer(model := llama(), **options)
    trainer.args._n_gpu, trainer._train_batch_size = 2, 4
    before = trainer.args.to_dict()
    with dlnb.pipelined(model, stages=2, devices="cpu", progress=False):
        trainer.train()
    assert trainer.model_wrapped is model and trainer.state.global_step == plain.state.global_step
    assert trainer.args.to_dict() == before and trainer.args.n_gpu == 2
    assert_same(model, expected, 1e-5)
    assert_same(*([entry.get("loss", 0.0) for entry in logged(each)] for each in (trainer, plain)), 1e-4)


def test_a_data_parallel_that_no_adapter_has_prevented_is_refused():
    wrapped = nn.DataParallel(model := Deep())
    wrapped.device_ids = [0, 1]
    with pytest.raises(ValueError, match="wrapped in DataParallel"), dlnb.pipelined(model, progress=False):
        wrapped(batches(4)[0][0])


def test_seq2seq_with_generation_in_its_evaluation(place):
    def build():
        sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 4, "num_heads": 4, "decoder_start_token_id": 0}
        config = hf.T5Config(vocab_size=len(WORDS), dropout_rate=0.0 if has_fakes(place) else 0.1, **sizes)
        return hf.T5ForConditionalGeneration(config)

    def cell(model):
        ids = [[tokenizer()(text)["input_ids"] for text in texts(18, seed)] for seed in (0, 1)]
        rows = [{"input_ids": source, "labels": target} for source, target in zip(*ids, strict=True)]
        args = arguments(hf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=4)
        trainer = hf.Seq2SeqTrainer(model, args, hf.DataCollatorForSeq2Seq(tokenizer()), train_dataset=rows)
        trainer.train()
        return logged(trainer), trainer.predict(rows[:3]).predictions

    assert_runs_like_the_plain_cell(build, cell, 1e-4, **place)


def lora(**options):
    return peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize("where", ["ample", "offloaded", "two stages", *ON_A_GPU])
def test_sft_with_qlora_checkpointing_and_8_bit_adamw(place):
    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    llama().save_pretrained("base")

    def build():
        quantized = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=quantized, device_map=USER["device"])

    def cell(model):
        args = arguments(trl.SFTConfig, optim="adamw_bnb_8bit", **{CHECKPOINTING: True})
        data = datasets.Dataset.from_dict({"text": texts(20)})
        options = {"processing_class": tokenizer(), "peft_config": lora(lora_dropout=0.1)}
        trainer = trl.SFTTrainer(model, args=args, train_dataset=data, **options)
        trainer.train()
        return logged(trainer)

    run, _ = assert_runs_like_the_plain_cell(build, cell, 1e-5, **with_memory(place, "2MB"))
    assert bool(run.plan.offload) == ("memory" in place)


@pytest.mark.parametrize("adapter", [True, False], ids=["LoRA", "reference model"])
def test_dpo(place, adapter):
    def cell(model):
        columns = {
            name: [f" {text}" for text in texts(18, n)] for n, name in enumerate(["prompt", "chosen", "rejected"])
        }
        options = {"peft_config": lora()} if adapter else {"ref_model": copy.deepcopy(model)}
        args = arguments(trl.DPOConfig, learning_rate=1e-2, **{CHECKPOINTING: False})
        data = datasets.Dataset.from_dict(columns)
        trainer = trl.DPOTrainer(model, args=args, train_dataset=data, processing_class=tokenizer(), **options)
        trainer.train()
        return logged(trainer)

    run, text = assert_runs_like_the_plain_cell(llama, cell, 1e-4, **with_memory(place, "2MB"))
    assert ("take turns" in text) == (adapter and run.plan.stages > 1)


def test_sentence_transformers(place):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0 if has_fakes(place) else 0.1)
    hf.BertModel(hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes, **rates)).save_pretrained(
        "base"
    )
    tokenizer().save_pretrained("base")

    def cell(model):
        data = datasets.Dataset.from_dict({"anchor": texts(24), "positive": texts(24, 1)})
        args = arguments(st.SentenceTransformerTrainingArguments, per_device_train_batch_size=4)
        trainer = st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))
        trainer.train()
        return logged(trainer), None if has_fakes(place) else model.encode(texts(3))  # Fakes have no inference mode.

    assert_runs_like_the_plain_cell(lambda: st.SentenceTransformer("base", device=USER["device"]), cell, 1e-4, **place)


class Lit(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net, self.losses = Deep(middle=lambda: [nn.Dropout(dropout)]), []

    def training_step(self, batch, _):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.losses.append(F.cross_entropy(self.net(batch[0]), batch[1]).item())

    def configure_optimizers(self):
        return adamw(self)


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "accumulate_grad_batches": 3, "enable_checkpointing": False} | options
    return lightning.Trainer(accelerator=USER["device"], gradient_clip_val=0.3, precision="64-true", **quiet, **options)


def loader(count):
    return torch.utils.data.DataLoader(batches(*[5] * count), batch_size=None)


def test_lightning_trains_validates_saves_and_resumes(place):
    def cell(model):
        (trainer := lightning_trainer()).fit(model, loader(7), loader(2))
        if not has_fakes(place):
            trainer.save_checkpoint(path := f"saved/{next(_folders)}.ckpt")
            lightning_trainer(max_epochs=3).fit(model, loader(7), ckpt_path=path)
        return model.losses

    options = with_memory(place, "700kB")
    run, text = assert_runs_like_the_plain_cell(lambda: Lit(0.0 if has_fakes(place) else 0.2), cell, **options)
    assert bool(run.plan.offload) == ("memory" in place) and "take turns" not in text
    assert [entry["epoch"] for entry in run.history][:6] == [1, 1, 1, 2, 2, 2]


def test_lightning_with_two_devices_stays_in_this_process_with_the_same_updates():
    (plain := lightning_trainer(accumulate_grad_batches=6)).fit(expected := Lit(), loader(12))
    trainer = lightning_trainer(devices=2, strategy="ddp_notebook")
    with dlnb.pipelined(model := Lit(), stages=2, devices="cpu", progress=False):
        trainer.fit(model, loader(12))
    assert_same(model, expected)
    assert trainer.global_step == plain.global_step and trainer.num_devices == 2


def test_fit_shows_the_line_where_it_would_ignore_a_training_step():
    with pytest.raises(TypeError, match="ignore the training_step .* `%%gpipe model`"):
        dlnb.fit(Lit(), batches())
    for trainer in (lightning_trainer(), language_trainer(llama())):
        with pytest.raises(TypeError, match="is a Trainer, .* `%%gpipe model`"):
            dlnb.fit(trainer, batches())
    model = Lit()
    model.forward = model.net.forward
    with pytest.warns(UserWarning, match="ignores the training_step"):
        dlnb.fit(model, batches(), loss="cross_entropy", progress=False)


def test_an_accelerate_loop(place):
    def cell(model):
        accelerator, losses = accelerate.Accelerator(cpu=USER["device"] == "cpu", gradient_accumulation_steps=3), []
        model, optimizer, data = accelerator.prepare(model, adamw(model), loader(8))
        for x, y in data:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    accelerate.state.AcceleratorState._reset_state(True)
    options = with_memory(place, "700kB")
    assert len(assert_runs_like_the_plain_cell(Deep, cell, **options)[0].losses) == 3


def test_a_diffusers_loop_with_a_vae(place):
    import diffusers

    def build():
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        return diffusers.UNet2DModel(8, 4, 4, block_out_channels=(32, 32), layers_per_block=1, **blocks)

    def cell(unet):
        device = USER["device"]
        vae = diffusers.AutoencoderKL(block_out_channels=(32,)).requires_grad_(False).to(device)
        unet.to(device)
        schedule, optimizer, losses = diffusers.DDPMScheduler(), adamw(unet), []
        for _ in range(3):
            latents = vae.encode(torch.randn(2, 3, 4, 4).to(device)).latent_dist.sample()
            noise, times = torch.randn_like(latents), torch.randint(1000, (2,)).to(device)
            (loss := F.mse_loss(unet(schedule.add_noise(latents, noise, times), times).sample, noise)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert_runs_like_the_plain_cell(build, cell, 1e-5, **place)


@pytest.mark.parametrize("where", [*EVERYWHERE, "offloaded from fakes"])
def test_generate(where, place):
    def cell(model):
        options = {"max_new_tokens": 5, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
        with torch.inference_mode("fakes" not in where):
            found = model.eval().generate(torch.tensor([[3, 4, 5], [6, 7, 8]], device=USER["device"]), **options)
        return found.sequences, found.logits

    run, _ = assert_runs_like_the_plain_cell(
        lambda: llama().to(USER["device"]), cell, 1e-5, **with_memory(place, "500kB")
    )
    assert bool(run.plan.offload) == ("offloaded" in where) and not run.losses
