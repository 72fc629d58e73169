"""DeepSpeed's ZeRO-3 with weights and optimizer on NVMe, on the model of `benchmarks.offload`.

It runs in an environment of its own, with Debian's libaio-dev and ninja-build. Its first run compiles for minutes.
"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517"}

import deepspeed
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.offload import LAYERS, ROWS, Meter, batch, transformer

_MMAP_THRESHOLD = -3  # For mallopt.


def _config(folder: str, tuned: dict[str, Any]) -> dict[str, Any]:
    nvme = {"device": "nvme", "nvme_path": folder}
    zero = {
        "stage": 3,
        "offload_param": nvme | {"buffer_count": 14, "buffer_size": 2_400_000, "max_in_cpu": 0},
        "offload_optimizer": nvme | {"buffer_count": 4} | tuned.get("optimizer", {}),
        **dict.fromkeys(["sub_group_size", "reduce_bucket_size"], 7_100_000),
        "stage3_max_live_parameters": 8_000_000,
        **dict.fromkeys(["stage3_prefetch_bucket_size", "stage3_max_reuse_distance"], 0),
        "stage3_param_persistence_threshold": 0,
    }
    return {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": zero,
        "aio": tuned.get("aio", {}),
    }


def _train(steps: int, tuned: dict[str, Any]) -> None:
    deepspeed.init_distributed("gloo")
    deepspeed.ops.op_builder.CPUAdamBuilder().load()
    deepspeed.ops.op_builder.AsyncIOBuilder().load()
    F.mse_loss(transformer(2, 96)(batch(2, 96)[0]), batch(2, 96)[1]).backward()
    one, meter, losses = batch(), Meter(), []
    with tempfile.TemporaryDirectory(dir=Path(__file__).parents[1] / ".venv") as folder:
        config = _config(folder, tuned)
        with deepspeed.zero.Init(remote_device="nvme", config_dict_or_path=config):
            model = transformer(LAYERS)
        for layer in model:  # Its attention reads this weight without calling the module.
            deepspeed.zero.register_external_parameter(layer.self_attn, layer.self_attn.out_proj.weight)
            deepspeed.zero.register_external_parameter(layer.self_attn, layer.self_attn.out_proj.bias)

        def forward(value: Any) -> Any:
            for layer in model:
                value = checkpoint(layer, value, use_reentrant=True)
            return value

        model.forward = forward  # type: ignore[method-assign]
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        for inputs, target in meter.data(one, steps):
            engine.backward(loss := F.mse_loss(engine(inputs.clone().requires_grad_()), target))
            engine.step()
            losses.append(loss.item())
    meter.report(losses)


# Lean: the small buffers above, with malloc returning freed blocks. Fast: reads and writes beside the update.
_TUNED: dict[str, Any] = {
    "lean": {},
    "fast": {
        "optimizer": {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12},
        "aio": {"block_size": 2**22, "queue_depth": 32, "intra_op_parallelism": 2, "overlap_events": True},
    },
}

if __name__ == "__main__":
    steps, tuning = json.loads(sys.argv[1])
    if tuning == "lean":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**20)
    _train(steps, _TUNED[tuning])
