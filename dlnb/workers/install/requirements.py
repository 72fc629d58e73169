"""Works out the packages that a worker needs, from the user's requirements and the notebook's versions."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dlnb.core.errors import BadType, BadValue, Missing
from dlnb.machine import packages
from dlnb.workers.protocol.hide_secrets import without_logins

# What dlnb needs on a worker, and what must match torch.
_ALWAYS = """boto3 cloudpickle filelock ipython matplotlib numba numpy nvidia-ml-py packaging platformdirs psutil
safetensors sympy torch torchaudio torchvision tqdm"""
# A worker gets these only if the notebook has imported them.
_IF_IMPORTED = """accelerate datasets diffusers einops jax keras lightning pandas peft PIL scipy sklearn tensorflow timm
tokenizers torchmetrics transformers"""
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow"}
# If the user asks for another version of a key, pip must be free to choose the versions of its values.
_TIED = {
    "torch": ("torchaudio", "torchvision", "sympy"),
    "numpy": ("matplotlib", "numba", "pandas", "scikit-learn", "scipy"),
    "transformers": ("tokenizers", "safetensors"),
}
_OPTIONS = "-i -f --index-url --extra-index-url --find-links --no-index --pre --trusted-host --no-binary --only-binary"
_OPTIONS += " --prefer-binary --require-hashes"


def of_notebook() -> dict[str, str]:
    names = _ALWAYS.split() + [_DISTRIBUTIONS.get(each, each) for each in _IF_IMPORTED.split() if each in sys.modules]
    return {name: version for name in names if (version := _installed(name))}


def _installed(name: str) -> str:
    return packages.version(name).partition("+")[0]  # Drop +cpu or +cu124, since the worker has other hardware.


def read(given: Any) -> list[str]:
    """Turns a list, a file's path or a string of requirements into lines for pip."""
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        named = isinstance(given, os.PathLike) or path.suffix in (".txt", ".in", ".yml", ".yaml", ".toml")
        if named or os.path.isfile(path):  # noqa: PTH113 - Path's raises for a long text.
            return list(_file(path, ()))
        given = [given] if "\n" in str(given) else re.split(r",\s*(?=[A-Za-z])(?![^\[]*\])", str(given))
    if not isinstance(given, list | tuple | set) or not all(isinstance(each, str) for each in given):
        raise BadType(f"`requirements` is a list of strings such as ['timm==1.0.3'], or a file's path; got {given!r}.")
    return list(_lines("\n".join(given), "`requirements`", Path(), ()))


def _file(path: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if not path.is_file():
        raise Missing(f"There is no requirements file {path}.")
    if path.suffix in (".yml", ".yaml", ".toml"):
        raise BadValue(f"{path} is not in pip's format. Give a requirements.txt, or a list of packages.")
    import webencodings  # type: ignore[import-untyped]  # Not at the top, since workers don't have it.

    if path.resolve() not in above:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8")  # It obeys a BOM, as in PowerShell's UTF-16.
        yield from _lines(text, str(path), path.parent, (*above, path.resolve()))


def _lines(text: str, source: str, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    bare = "\n".join(re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\ufeff", "").splitlines())
    for line in filter(None, map(str.strip, (bare + "\n").replace("\\\n", " ").splitlines())):
        line = " ".join(line.split())
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]?(.+)", line):
            yield from _file(folder / included[1].strip("\"'").replace("\\", "/"), above)
        elif frozen := re.fullmatch(r"([\w.-]+) @ file://.*/work(?:/dist/.*)?", line):
            yield frozen[1]  # For a conda package, pip freeze writes conda-build's folder, which is useless.
        elif re.match(r"(-e |--editable[ =])?(git\+|https?://)", line):
            yield re.sub("^(-e |--editable[ =])", "", line)
        elif re.split("[ =]", line)[0] in _OPTIONS.split():
            yield line
        elif _parse(line) and not re.search(r"\.(whl|tar\.gz|zip)$", line.partition("@")[0]):
            yield line if "--hash" in line else re.sub(r"(==\s*[\d.]+)\+(cpu|cu\d+)\b", _variant(text), line)
        else:
            local = re.match(r"-e|--editable|[./~]|.*\.(whl|tar\.gz|zip)$", line)
            fix = "The workers can't see this machine's files, and local modules are sent anyway: remove it."
            fix = fix if local else "Write it like timm, timm==1.0.3 or timm>=1, one on each line."
            raise BadValue(f"{source} has {without_logins(line)!r}, which the workers can't install. {fix}")


def _variant(text: str) -> str:
    """The replacement for a version such as 2.6.0+cu124: the suffix stays only if the file names an index."""
    return r"\g<0>" if re.search(r"^\s*(-[if]\b|--(extra-)?index-url|--find-links)", text, re.M) else r"\1"


def _parse(line: str) -> Requirement | None:
    try:
        return Requirement(line.partition(" --hash")[0])
    except InvalidRequirement:
        return None


def resolve(lines: list[str], pins: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Returns the versions to pin, and the remaining lines for pip. The user's versions beat the notebook's."""
    pins, rest, hashed = dict(pins), [], any("--hash" in line for line in lines)
    for line in lines:
        wanted = _parse(line)
        name = canonicalize_name(wanted.name) if wanted else ""
        have = name and (pins.get(name) or _installed(name))
        if wanted and have and not wanted.url and wanted.specifier.contains(have, prereleases=True):
            if not wanted.marker:
                pins[name] = have
            if not (wanted.extras or wanted.marker or hashed):
                continue
        elif name in pins:
            freed = [each for each in (name, *_TIED.get(name, ())) if pins.pop(each, None)]
            rest += [] if hashed else freed
        rest.append(line)
    return pins, rest
