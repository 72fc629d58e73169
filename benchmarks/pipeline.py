"""`%gpipe` beside its peers: `python -m benchmarks.pipeline [PART ...]`."""

import torch

from benchmarks.fine_tuning import budgets, lora
from benchmarks.gpu import gpu_full, gpu_lora, gpu_trainer
from benchmarks.memory import largest, memory
from benchmarks.offload import offload_budget, offload_depth, offload_llama, offload_speed
from benchmarks.overhead import overlap, start_up, tiny_layers
from benchmarks.own_loop import trainer_largest, trainer_overhead, trainer_overlap
from benchmarks.planning import idle, predictions
from benchmarks.processes import first_step, rank_memory, scripted
from benchmarks.saving import saving
from benchmarks.simulated import simulated
from benchmarks.simulated_offload import simulated_offload
from benchmarks.speed import DEVICES, same_split, speed
from benchmarks.timing import run_parts
from benchmarks.view import drawing, loading, view

if __name__ == "__main__":
    run_parts(
        [
            speed,
            same_split,
            start_up,
            tiny_layers,
            overlap,
            lora,
            budgets,
            memory,
            largest,
            offload_speed,
            offload_depth,
            offload_budget,
            offload_llama,
            trainer_overhead,
            trainer_overlap,
            trainer_largest,
            gpu_full,
            gpu_lora,
            gpu_trainer,
            idle,
            predictions,
            saving,
            view,
            drawing,
            loading,
            scripted,
            first_step,
            rank_memory,
            simulated,
            simulated_offload,
        ],
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, stages on {' and '.join(DEVICES)}",
    )
