"""Checks that the user gave a built and compiled Keras 3 model, and loads it if they gave a path."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.version import Version

from dlnb.core.errors import BadType, BadValue, Missing, NotInstalled
from dlnb.machine import packages
from dlnb.tpu.compiler import local_tpu
from dlnb.tpu.compiler.install import INSTALL
from dlnb.tpu.keras_step.keras_internals import STEP

OLDEST_KERAS = (3, 16)


def require() -> None:
    """Raises unless a new enough Keras is installed.

    It doesn't import Keras, since the cell may still choose a backend.
    """
    if importlib.util.find_spec("keras") is None:
        raise NotInstalled(f"This needs Keras. {INSTALL}")
    version = getattr(sys.modules.get("keras"), "__version__", None) or packages.version("keras")
    if version and Version(version).release < OLDEST_KERAS:
        # Only Keras is named, since a TPU image's JAX has to match its libtpu.
        fix = "Run: pip install 'keras>=3.16', and restart the kernel."
        raise NotInstalled(f"This needs Keras 3.16 or newer, and {version} is installed. {fix}")


def keras() -> ModuleType:
    require()
    local_tpu.keep_libtpu_offline()
    try:
        module = importlib.import_module("keras")
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "jax"):
            raise
        fix = INSTALL if error.name == "jax" else "Run pip install tensorflow, or set KERAS_BACKEND=jax and restart."
        raise NotInstalled(f"Keras is set to use {error.name}, which is not installed. {fix}") from None
    return module


def family(model: Any) -> str:
    """Returns "keras", "keras 2", "torch" or "", without importing any of those libraries."""
    bases = {(base.__module__, base.__name__) for base in type(model).__mro__}
    if any(module.endswith(".engine.training") and name == "Model" for module, name in bases):
        return "keras 2"
    if issubclass(type(model), getattr(sys.modules.get("keras"), "Model", ())):
        return "keras"
    return "torch" if ("torch.nn.modules.module", "Module") in bases else ""


def accept(given: Any) -> Any:
    kind = family(given)
    if kind == "torch":
        raise BadType("This is a PyTorch model, and dlnb.tpu takes Keras 3. To train it on several GPUs, use %gpipe.")
    if kind == "keras 2":
        raise BadType(
            "This is a Keras 2 model. Build it with Keras 3: import keras, and don't use tf_keras or "
            "TF_USE_LEGACY_KERAS. Or save it as .h5, and pass that path."
        )
    if not kind and not isinstance(given, str | os.PathLike):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        raise BadType(f"`model` must be a keras.Model, or the path of a .keras or .h5 file; got {what}.")
    if (backend := keras().backend.backend()) not in ("tensorflow", "jax"):
        raise BadValue(f"Keras's {backend} backend can't use TPUs. Restart with KERAS_BACKEND=jax or tensorflow.")
    STEP.require()
    model = given if kind else _load(Path(given).expanduser())
    has_only_a_step = overrides(model, "train_step") and model.layers and all(each.built for each in model.layers)
    if not model.built and not has_only_a_step:
        raise BadValue(f"{model.name} is not built. Begin it with keras.Input(shape), or call it once on a batch.")
    if not model.compiled or model.optimizer is None:
        call = "Call" if kind else "Load it with keras.saving.load_model, and call"
        raise BadValue(f"{model.name} is not compiled. {call} its compile(optimizer=..., loss=...) first.")
    for layer in layers(model):
        for name, value in vars(layer).items():
            if type(value).__module__.startswith("tensorflow.") and hasattr(value, "assign"):
                raise BadValue(f"{layer.name}.{name} is a tf.Variable, which Keras 3 doesn't track. Use add_weight.")
    return model


def is_keras(thing: Any) -> bool:
    """Whether a function, a class or an object's class is Keras's own."""
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def overrides(model: Any, *methods: str) -> list[str]:
    """Those of the named methods that the user has overridden."""
    return [name for name in methods if not is_keras(getattr(model, name))]


def functional(model: Any) -> Any:
    """The Functional model in which a Sequential keeps its graph. Any other model is returned as it is."""
    return getattr(model, "_functional", None) or model


def layers(model: Any) -> list[Any]:
    """The model, followed by all its layers at any depth. Empty for what is not a layer, such as a `keras.ops` call."""
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else []


def _load(path: Path) -> Any:
    if path.suffix not in (".keras", ".h5", ".hdf5"):
        raise BadValue(f"{path} is not a .keras or .h5 file. Save the model with model.save('name.keras').")
    if not path.exists():
        raise Missing(f"There is no file {path}. Check the path.")
    try:
        # The path is made absolute, since Keras would download one that looks like a URL.
        model = keras().saving.load_model(path.absolute(), safe_mode=True)
    except Exception as error:
        cause = error
        while cause.__context__ and isinstance(cause.__context__, Exception):
            cause = cause.__context__
        reason = " ".join(str(cause).split()).split(". ")[0][:200]
        raise BadValue(
            f"Keras can't load {path} in its safe mode: {reason}. If you trust the file, load it with "
            "keras.saving.load_model and its custom_objects or safe_mode, and pass the model."
        ) from None
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and optimizer.built and not optimizer._trainable_variables:
        # From an .h5 file, Keras builds the optimizer for no weights, so it could not train.
        model.optimizer = type(optimizer).from_config(optimizer.get_config())
    return model
