"""Chooses the modules at which a model that is no Sequential is cut into blocks."""

from collections.abc import Iterable

from torch import nn

_LISTS = nn.ModuleList | nn.Sequential | nn.ModuleDict
_ONE_PIECE = ("torch.nn.utils.parametrize", "torch.jit", "torch.nn.modules.activation")  # They call no child.


class CutPoints:
    """`paths` names the model's repeated layers, and the modules with weights around them. None contains another."""

    def __init__(self, model: nn.Module, named: Iterable[str]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._total = self._size("")
        self._named = set(named)
        self.paths = self._inside("")

    def refine(self) -> bool:
        """Replaces the largest of `paths` by its children. Returns False if no module can be cut further."""
        path = max((path for path in self.paths if self._parts(path)), key=self._size, default=None)
        if path is not None:
            self.paths = [each for each in self.paths if each != path] + self._inside(path)
        return path is not None

    def can_refine(self) -> bool:
        return any(map(self._parts, self.paths))

    def _inside(self, path: str) -> list[str]:
        in_list, found = isinstance(self._modules[path], _LISTS), []
        for part in self._parts(path):
            found += self._inside(part) if self._should_cut_inside(part, in_list) else [part]
        return found

    def _should_cut_inside(self, path: str, in_list: bool) -> bool:
        if not self._parts(path):
            return False
        if any(name.startswith(f"{path}.") for name in self._named):
            return True
        has_list = any(isinstance(part, nn.ModuleList | nn.Sequential) for part in self._modules[path].modules())
        return self._size(path) > self._total / 2 or (has_list and (not in_list or self._size(path) > self._total / 4))

    def _parts(self, path: str) -> list[str]:
        if type(self._modules[path]).__module__.startswith(_ONE_PIECE):
            return []
        parts = (f"{path}.{name}" if path else name for name in self._modules[path]._modules)
        return [part for part in parts if part in self._modules and self._size(part)]

    def _size(self, path: str) -> int:
        return sum(weight.numel() for weight in self._modules[path].parameters())
