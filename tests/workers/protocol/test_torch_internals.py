import pickle
import sys
from types import SimpleNamespace

import torch

from dlnb.workers.protocol.torch_internals import GLOBAL_HOOKS, STORAGE_LOADER, write_count


def test_a_pickled_tensor_names_the_storage_loader():
    assert all(name.encode() in pickle.dumps(torch.ones(1)) for name in STORAGE_LOADER)


def test_a_global_hook_is_in_a_table_with_the_prefix():
    module, prefix = GLOBAL_HOOKS
    with torch.nn.modules.module.register_module_forward_hook(print):
        tables = [table for name, table in vars(sys.modules[module]).items() if name.startswith(prefix)]
        assert any(print in table.values() for table in tables if isinstance(table, dict))


def test_a_write_is_seen_and_a_tensor_without_a_count_never_passes_for_unchanged():
    tensor, without = torch.ones(1), SimpleNamespace(is_inference=lambda: False)
    before = write_count(tensor)
    assert before == write_count(tensor) != write_count(tensor.add_(1))
    assert write_count(without) != write_count(without)
