"""Real architectures from transformers, timm and diffusers, tiny and with random weights, and batches for them."""

import copy
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import zoo
from tests.support.plain import plain_loop, sgd

FLOAT64, FLOAT32 = 1e-9, 2e-6  # Many models compute their loss, norms or softmax in float32, whatever their weights.


@dataclass(frozen=True)
class Architecture:
    model: Callable
    batch: Callable  # From a step's number to a batch of four rows.
    tolerance: float = FLOAT64
    exact_chunks: bool = True  # Whether accumulating the gradients of chunks gives the whole batch's.
    loss: Callable | None = None  # With None, batches are keywords and the model returns its own loss.
    quantized: bool = False  # bitsandbytes has no float64.

    def build(self):
        """The model and two batches. They are the same at each call, so a second call stands in for a copy."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            data = [self.batch(step) for step in range(2)]
            model = self.model().train()
        return model if self.quantized else model.double(), data

    def plain_loop(self, model, data):
        return plain_loop(model, data, self.loss, sgd(model)) if self.loss else zoo.own_loop(model, data)


def noise(*shape):
    return torch.randn(4, *shape, dtype=torch.float64)


def text(step):
    # The halves of a batch have different numbers of tokens, so a mean of their means would be wrong.
    lengths = torch.tensor([[8, 6, 3, 4], [2, 5, 10, 7]][step])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    ids = torch.randint(3, 30, mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classified_text(step):
    return text(step) | {"labels": torch.randint(2, (4,))}


def translation(step):
    return text(step) | {"labels": text(1 - step)["labels"]}


def transcript(step):
    return {"input_features": noise(6, 16), "labels": text(step)["labels"]}


def waveform(step):
    return {"input_values": noise(160 + 16 * step), "labels": text(step)["labels"]}


def image(step):
    return {"pixel_values": noise(3, 16, 16), "labels": torch.randint(2, (4,))}


def segmentation(step):
    labels = torch.randint(3, (4, 16, 16))
    labels[step, :9] = 255  # Pixels that the loss ignores.
    return image(step) | {"labels": labels}


def captions(step):
    batch = text(step)
    del batch["labels"]
    return batch | {"pixel_values": noise(3, 16, 16), "return_loss": True}


def image_and_text(step):
    # Each row starts with a placeholder for each of its image's four patches.
    starts = {"input_ids": 31, "attention_mask": 1, "labels": -100}
    batch = {name: F.pad(value, (4, 0), value=starts[name]) for name, value in text(step).items()}
    return batch | {"pixel_values": noise(3, 16, 16)}


def image_and_class(step):
    return noise(3, 64, 64), torch.randint(3, (4,))


def denoising(*conditions):
    return lambda step: (noise(2, 8, 8), torch.randint(1000, (4,)), *(make() for make in conditions), noise(2, 8, 8))


def sample_error(output, target):
    return F.mse_loss(output.sample, target)


WORDS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BODY = {"num_hidden_layers": 3, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TEXT = WORDS | BODY | {"max_position_embeddings": 32}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
SLIDING = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "experts_implementation": "eager"}  # The grouped kernel has no float64.
MIXTRAL = EXPERTS | {"num_local_experts": 4}
QWEN_MOE = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
T5 = WORDS | {"num_layers": 2, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "decoder_start_token_id": 0}
BART = WORDS | {"d_model": 16, "decoder_start_token_id": 1}
for stack in ("encoder", "decoder"):
    BART |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
WAVES = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (4, 2), "num_conv_pos_embedding_groups": 2}
WAVES |= WORDS | BODY | {"num_conv_pos_embeddings": 4, "mask_time_prob": 0.0}
PATCHES = BODY | {"image_size": 16, "patch_size": 8}
PYRAMID = {"hidden_sizes": [4, 8], "depths": [2, 1]}
SEGFORMER = PYRAMID | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8}
LLAVA = {"text_config": GROUPED | {"model_type": "llama"}, "image_token_index": 31}
LLAVA |= {"vision_config": PATCHES | {"model_type": "clip_vision_model"}}


def hub(name, settings, **more):
    def build():
        import transformers

        kind = getattr(transformers, name)
        # Each family has its own names for its random parts.
        words = ("dropout", "pdrop", "drop_path", "layerdrop", "jitter")
        defaults = kind.config_class().to_dict()
        calm = {key: 0.0 for key in defaults if isinstance(defaults[key], float) and any(word in key for word in words)}
        # A config writes to the dicts that it is given.
        return kind(kind.config_class(**copy.deepcopy(calm | settings | more)))

    return build


llama = hub("LlamaForCausalLM", GROUPED)


def checkpointed(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def lora(bits=None):
    import peft

    model = hub("LlamaForCausalLM", GROUPED, hidden_size=64, intermediate_size=64, head_dim=32)()
    if bits:
        quantize(model, bits)
    # By default half of an adapter is zero, and the other half gets no gradient in the first step.
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def quantize(model, bits):
    layers = pytest.importorskip("bitsandbytes").nn
    kinds = {
        4: functools.partial(layers.Linear4bit, quant_type="nf4"),
        8: functools.partial(layers.Linear8bitLt, has_fp16_weights=False),
    }
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = kinds[bits](layer.in_features, layer.out_features, bias=False)
            packed.load_state_dict(layer.state_dict())
            model.model.layers.set_submodule(name, packed.to("cpu"))  # The move quantizes.
    setattr(model, f"is_loaded_in_{bits}bit", True)  # By this peft chooses its adapters for such layers.


@functools.cache
def import_timm():
    """timm lies apart and has no torchvision, which it imports but these models don't use."""
    folder = Path(sys.prefix, "timm")
    if not folder.exists() and importlib.util.find_spec("timm"):  # As on Colab.
        return importlib.import_module("timm")
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("timm is not installed. `make test` installs it")
    importlib.import_module("torch._dynamo")  # It looks for torchvision, and must not find the stand-in.
    absent = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (nn.Module,), {}))
    parts = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for part in parts:
            patch.setitem(sys.modules, f"torchvision{part}", absent)
        timm = importlib.import_module("timm")
    # Other libraries would take timm for installed, and its schedulers' tests import it in their own way.
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]
    return timm


def from_timm(module, name, exact_chunks=True, **settings):
    def build():
        return getattr(getattr(import_timm().models, module), name)(num_classes=3, **settings)

    return Architecture(build, image_and_class, FLOAT64, exact_chunks, F.cross_entropy)


def from_diffusers(name, batch, tolerance=FLOAT64, **settings):
    def build():
        import diffusers

        model = getattr(diffusers, name)(in_channels=2, out_channels=2, sample_size=8, **settings)
        for module in model.modules():
            if hasattr(module, "dropout_prob"):  # A DiT drops labels at random, and has no setting for it.
                module.dropout_prob = 0.0
        return model

    return Architecture(build, batch, tolerance, loss=sample_error)


def decoder(name, settings, exact_chunks=True, **more):
    return Architecture(hub(f"{name}ForCausalLM", settings, **more), text, FLOAT32, exact_chunks)


def encoder(name, settings, tolerance=FLOAT64, **more):
    return Architecture(hub(f"{name}ForMaskedLM", settings, **more), text, tolerance)


def classifier(name, settings, exact_chunks=True, **more):
    return Architecture(hub(f"{name}ForImageClassification", settings, **more), image, FLOAT64, exact_chunks)


LEVELS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
TOKENS = {"img_size": 64, "patch_size": 16, "embed_dim": 16}

ARCHITECTURES = {
    "gpt2": Architecture(hub("GPT2LMHeadModel", WORDS, n_layer=3, n_embd=16, n_head=2), text, FLOAT32),
    "llama": Architecture(llama, text, FLOAT32),
    "mistral": decoder("Mistral", GROUPED, sliding_window=4),
    "qwen2": decoder("Qwen2", GROUPED, tie_word_embeddings=True),
    "qwen3": decoder("Qwen3", GROUPED),
    # In float64 it gives NaN where a window holds only padding.
    "gemma2": decoder("Gemma2", SLIDING, sliding_window=9),
    "gemma3": decoder("Gemma3", SLIDING),
    "phi": decoder("Phi", TEXT),
    "phi3": decoder("Phi3", TEXT),
    "falcon": decoder("Falcon", WORDS, num_hidden_layers=3, hidden_size=16, num_attention_heads=2),
    "opt": decoder("OPT", TEXT, ffn_dim=24, word_embed_proj_dim=8),
    "bloom": decoder("Bloom", WORDS, n_layer=3, hidden_size=16, n_head=2),
    "gpt-neox": decoder("GPTNeoX", TEXT),
    "mamba": decoder("Mamba", WORDS, num_hidden_layers=3, hidden_size=16, state_size=4),
    "mixtral": decoder("Mixtral", MIXTRAL),
    "qwen3-moe": decoder("Qwen3Moe", QWEN_MOE),
    # The load-balancing loss is a product of two means over the batch.
    "mixtral-balanced": decoder("Mixtral", MIXTRAL | BALANCED, exact_chunks=False),
    "qwen2-moe-balanced": decoder("Qwen2Moe", QWEN_MOE | BALANCED, False, shared_expert_intermediate_size=8),
    "bert": encoder("Bert", TEXT),
    "roberta": Architecture(hub("RobertaForSequenceClassification", TEXT), classified_text),
    "albert": encoder("Albert", TEXT, embedding_size=8),  # One layer, called three times.
    "deberta-v2": encoder("DebertaV2", TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8),
    "modernbert": encoder("ModernBert", TEXT, FLOAT32, cls_token_id=1, sep_token_id=2, local_attention=4),
    "distilbert": encoder("DistilBert", WORDS, n_layers=3, dim=16, hidden_dim=24, n_heads=2),
    "t5": Architecture(hub("T5ForConditionalGeneration", T5), translation, FLOAT32),
    "bart": Architecture(hub("BartForConditionalGeneration", BART), translation),
    # The encoder's layers are never called, so they must get no gradient, and no decay.
    "bart-layerdrop": Architecture(hub("BartForConditionalGeneration", BART, encoder_layerdrop=1.0), translation),
    "whisper": Architecture(
        hub("WhisperForConditionalGeneration", BART, num_mel_bins=6, max_source_positions=8), transcript
    ),
    "wav2vec2": Architecture(hub("Wav2Vec2ForCTC", WAVES, ctc_loss_reduction="mean"), waveform, FLOAT32),
    "vit": classifier("ViT", PATCHES),
    "swin": classifier("Swin", {"image_size": 16, "window_size": 2}, embed_dim=8, depths=[2, 1], num_heads=[1, 2]),
    "convnext": classifier("ConvNext", PYRAMID, num_stages=2, layer_scale_init_value=0.5),
    # These two have BatchNorm.
    "resnet": classifier("ResNet", PYRAMID, exact_chunks=False, embedding_size=4, layer_type="basic"),
    "segformer": Architecture(
        hub("SegformerForSemanticSegmentation", SEGFORMER, sr_ratios=[2, 1], num_labels=3),
        segmentation,
        exact_chunks=False,
    ),
    # A contrastive loss compares each row with all the others.
    "clip": Architecture(
        hub("CLIPModel", {"text_config": TEXT, "vision_config": PATCHES}, projection_dim=8),
        captions,
        exact_chunks=False,
    ),
    "llava": Architecture(hub("LlavaForConditionalGeneration", LLAVA), image_and_text, FLOAT32),
    "llama-checkpointed": Architecture(lambda: checkpointed(reentrant=False), text, FLOAT32),
    "llama-checkpointed-reentrant": Architecture(lambda: checkpointed(reentrant=True), text, FLOAT32),
    "llama-lora": Architecture(lora, text, FLOAT32),
    "llama-lora-4bit": Architecture(lambda: lora(4), text, FLOAT32, quantized=True),
    "llama-lora-8bit": Architecture(lambda: lora(8), text, FLOAT32, quantized=True),
    "timm-vit": from_timm("vision_transformer", "VisionTransformer", depth=3, num_heads=2, **TOKENS),
    "timm-eva": from_timm("eva", "Eva", depth=3, num_heads=2, use_rot_pos_emb=True, **TOKENS),
    "timm-mixer": from_timm("mlp_mixer", "MlpMixer", num_blocks=3, **TOKENS),
    "timm-swin": from_timm(
        "swin_transformer",
        "SwinTransformer",
        depths=(2, 1),
        num_heads=(1, 2),
        window_size=2,
        drop_path_rate=0.0,
        **TOKENS,
    ),
    "timm-convnext": from_timm("convnext", "ConvNeXt", depths=(1, 1, 2, 1), dims=(4, 8, 8, 8), ls_init_value=0.5),
    # These two have BatchNorm.
    "timm-resnet": from_timm("resnet", "resnet10t", exact_chunks=False, channels=(8, 8, 8, 8), zero_init_last=False),
    "timm-efficientnet": from_timm("efficientnet", "test_efficientnet", exact_chunks=False),
    "unet": from_diffusers(
        "UNet2DModel",
        denoising(),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **LEVELS,
    ),
    "unet-conditioned": from_diffusers(
        "UNet2DConditionModel",
        denoising(lambda: noise(5, 6)),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=6,
        attention_head_dim=2,
        **LEVELS,
    ),
    "dit": from_diffusers(
        "DiTTransformer2DModel",
        denoising(lambda: torch.randint(10, (4,))),
        num_layers=3,
        num_attention_heads=2,
        attention_head_dim=8,
    ),
    "autoencoder-kl": from_diffusers(
        "AutoencoderKL",
        lambda step: (noise(2, 8, 8),) * 2,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **LEVELS,
    ),
}
