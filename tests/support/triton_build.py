"""Compiles the kernels for a card that isn't there, with the arguments that real launches give them."""

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from dlnb.kernels.cuda import triton_launch
from dlnb.kernels.cuda.interface import Job


class Absent:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def build(capability):
    """Prints the name of each kernel that became machine code."""

    def compile_only(kernel, grid):
        def run(**arguments):
            compiled = kernel.run(grid=grid, warmup=True, **arguments)
            assert compiled.asm["cubin"].startswith(b"\x7fELF")
            print(compiled.name)

        return run

    driver.set_active(Absent(capability))
    JITFunction.__getitem__ = compile_only
    long, batched = torch.zeros(1, 4096, dtype=torch.long), torch.zeros(2001, 3, dtype=torch.uint8).T
    single, huge = long[:, :1].to(torch.uint64), long[:, :1].expand(1, 2**32)
    for job, size in [
        (Job(long), 200),
        (Job(huge), 10**5),
        (Job(batched), 2),
        (Job(single, weights=single), 1),
        (Job(batched, weights=batched.bfloat16()), 9),
        (Job(long.half(), weights=long.double()), 9),
        (Job(long.int(), predicted=long.float()), 10),
    ]:
        triton_launch.length(job)
        triton_launch.count(job, size)
