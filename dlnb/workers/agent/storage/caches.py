"""Recognizes cache folders, which are not results because they can be rebuilt. In doubt, a folder is a result."""

from collections.abc import Mapping
from pathlib import Path

from dlnb.workers.protocol import file_stream

_NAMES = {
    *("__pycache__", ".cache", ".ipynb_checkpoints", ".pytest_cache", ".mypy_cache", ".ruff_cache", "node_modules"),
    *(".triton", ".nv", ".locks", "http-v2", "selfcheck"),  # Triton's, CUDA's, Hugging Face's, and two of pip's.
}
_PREFIXES = (file_stream.PARTIAL, "torchinductor_")
_HUB = ("models--", "datasets--", "spaces--")  # A repository in a Hugging Face cache, wherever that is.
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")
_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"),
    *("PIP_CACHE_DIR", "UV_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR"),
)


class Caches:
    def __init__(self, working_folder: Path, env: Mapping[str, str]) -> None:
        self._chosen = {working_folder / env[name] for name in _VARIABLES if env.get(name)}

    def __contains__(self, folder: Path) -> bool:
        name = folder.name
        if name in _NAMES or name.startswith(_PREFIXES) or folder in self._chosen:
            return True
        return any((folder / marker).exists() for marker in (*_MARKERS, *(["blobs"] if name.startswith(_HUB) else [])))
