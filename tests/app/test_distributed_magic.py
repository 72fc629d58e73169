"""`--engine distributed` in a real kernel."""

import os
import signal

import pytest

from tests.support import kernel as kernels
from tests.support.ranks import ranks
from tests.support.waiting import is_gone, until

pytestmark = pytest.mark.slow

_CELL = """
%load_ext dlnb
import copy, dlnb, torch
from torch import nn

SCALE = 0.5

class Block(nn.Linear):
    def forward(self, x):
        return x + SCALE * super().forward(x).tanh()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(6, 6) for _ in range(2)), nn.Linear(6, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(6.0).double().mul(index).sin(), index % 4

def focal(output, target):
    return (nn.functional.cross_entropy(output, target, reduction="none") ** 2).mean() * SCALE

data, reference = torch.utils.data.DataLoader(Points(), 8), Net().double()
first = nn.Sequential(*copy.deepcopy(reference.blocks), copy.deepcopy(reference.head))
second = copy.deepcopy(reference)
optimizer = torch.optim.AdamW(reference.parameters())
for x, y in data:
    optimizer.zero_grad()
    focal(reference(x), y).backward()
    optimizer.step()
"""


def test_a_cells_classes_train_in_two_runs_at_once_and_a_dead_kernel_leaves_no_process(tmp_path):
    with kernels.start(tmp_path) as kernel:
        assert kernel.run(_CELL).status == "ok"
        assert kernel.complete("%gpipe first data --engine di") == ["%gpipe first data --engine distributed"]
        line = "data --loss focal --engine distributed --stages 2 --chunks 2"
        cell = kernel.run(f"""
import threading
both = threading.Event()
waits = [lambda run, logs: both.wait()]
one = %gpipe first {line} --background --callbacks waits
sets = [lambda run, logs: both.set()]
%gpipe second {line} --callbacks sets
one.wait()
for model in (first, second):
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))
""")
        assert cell.status == "ok", cell.text
        pid = kernel.manager.provisioner.pid
        assert not ranks(below=pid)
        assert kernel.run(f"%gpipe first {line} --background --steps 99999").status == "ok"
        left = {each.pid for rank in ranks(below=pid) for each in (rank, rank.parent())}
        os.kill(pid, signal.SIGKILL)
        until(lambda: len(left) == 3 and all(map(is_gone, left)))
