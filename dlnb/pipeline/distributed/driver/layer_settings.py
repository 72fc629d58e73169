"""Takes a snapshot of what user code may set during a run: layers' plain attributes, and which weights are trained."""

from dlnb.pipeline.optim.train_state import TrainState

PLAIN_TYPES = frozenset([type(None), bool, int, float, str])


class LayerSettings:
    def __init__(self, train_state: TrainState) -> None:
        self._optimizer, self._groups = train_state.optimizer, len(train_state.optimizer.param_groups)
        self._trained = {weight: weight.requires_grad for weight in train_state.weights.values()}
        self._values = {
            layer: {name: value for name, value in vars(layer).items() if type(value) in PLAIN_TYPES}
            for module in train_state.modules
            for layer in module.modules()
        }

    def differ_from(self, other: "LayerSettings") -> bool:
        return self._values != other._values or list(self._trained.values()) != list(other._trained.values())

    def restore(self) -> None:
        del self._optimizer.param_groups[self._groups :]
        kept = {weight for group in self._optimizer.param_groups for weight in group["params"]}
        for weight, trained in self._trained.items():
            weight.requires_grad_(trained)
            if weight not in kept:
                self._optimizer.state.pop(weight, None)
        for layer, values in self._values.items():
            vars(layer).update(values)
