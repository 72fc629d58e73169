"""Notes the calls of outermost modules, and runs other work in the loop's own thread between its phases.

torch.compile compiles neither these functions nor any that they call.
"""

import statistics
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

_MOST_SHAPES = 2000


class Observer(Protocol):
    """Follows a loop call by call. Only `tune` pays for that."""

    def on_call(self, module: Any, args: Any, keywords: Any) -> None: ...
    def on_return(self, seconds: float) -> None: ...
    def on_loader(self, loader: Any, iterator: Any) -> None: ...
    def on_batch(self, iterator: Any) -> None: ...
    def on_optimizer(self, optimizer: Any) -> None: ...
    def on_step(self, phases: tuple[float, ...]) -> None: ...


class ModelCalls:
    def __init__(self) -> None:
        self.jobs: deque[Callable[[Any], None]] = deque()  # Each gets the output of the next forward pass.
        self.observers: list[Observer] = []
        self.has_backward_threads = False  # Whether another thread may free a graph while this one reads it.
        self.reset()

    def reset(self) -> None:
        self.model: Callable[[], Any] = lambda: None  # A weak reference to the module that was called last.
        self.first_node: float = float("inf")  # The number of that call's first autograd node.
        self._shapes: dict[tuple[int, Any], int] = {}  # How often each module got a batch of each shape.
        self._latest: tuple[int, Any] = 0, ()

    def note(self, module: Any, shape: Any, first_node: float) -> None:
        key = id(module), shape
        if key[0] != self._latest[0]:
            self.model = weakref.ref(module)
        self._latest, self.first_node = key, first_node
        if (count := self._shapes.get(key, 0)) or len(self._shapes) < _MOST_SHAPES:
            self._shapes[key] = count + 1

    def run_jobs(self, output: Any) -> None:
        while self.jobs:
            self.jobs.popleft()(output)

    def tell(self, event: str, *args: Any) -> None:
        for observer in self.observers:
            getattr(observer, event)(*args)

    def batch(self) -> dict[str, Any]:
        """The shape of the latest batch's first tensor, and the usual and the largest one before it."""
        module, latest = self._latest
        if not latest:
            return {}
        earlier = {shape: n - (shape == latest) for (key, shape), n in self._shapes.copy().items() if key == module}
        shapes = sorted((shape for shape, count in earlier.items() if count and shape), key=lambda each: each.numel())
        if not shapes:
            return {"shape": list(latest), "before": 0}
        count = sum(earlier[shape] for shape in shapes)
        middle = statistics.median_low(
            n for n, shape in enumerate(shapes) for _ in range(-(-99 * earlier[shape] // count))
        )
        return {"shape": list(latest), "before": count, "usual": list(shapes[middle]), "largest": list(shapes[-1])}
