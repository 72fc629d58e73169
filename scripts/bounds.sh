#!/usr/bin/env bash
# Runs the tests that need no browser, in an environment of their own.
#   scripts/bounds.sh lowest 3.11     the lower bounds of pyproject.toml
#   scripts/bounds.sh highest 3.14    the newest of everything
#   scripts/bounds.sh colab 3.13      a Colab runtime's versions, with the Keras tests too
# Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
end=${1:?lowest, highest or colab} python=${2:?a version of Python}
shift 2
env=.venv/bounds/$end
tools=(pytest pytest-xdist hypothesis ipykernel jupyter-server nbconvert papermill pandas scikit-learn torchmetrics torchgpipe tensorboard
  transformers peft bitsandbytes schedulefree torchdata 'moto[server]')

make --silent front # An editable install does not build the widget.
uv venv --quiet --clear --python "$python" "$env"
if [ "$end" = lowest ]; then
  uv pip compile --quiet --python "$env" --resolution lowest-direct --no-deps pyproject.toml >"$env/bounds.txt"
  tools+=(--constraint "$env/bounds.txt")
fi
if [ "$end" = colab ]; then
  # %%tpu asks for a newer Keras, which a user installs beside the runtime's JAX.
  grep -v '^keras' requirements/colab.txt >"$env/bounds.txt"
  tools+=(--requirement "$env/bounds.txt" 'keras>=3.16' accelerate datasets diffusers lightning sentence-transformers trl)
  [ $# -gt 0 ] || set -- tests/{app,core,ui,machine,kernels,profiler,pipeline,tpu,workers}
fi
uv pip install --quiet --python "$env" --editable . "${tools[@]}"
uv pip install --quiet --python "$env" --no-deps --target "$env/timm" timm # As in the Makefile.
[ $# -gt 0 ] || set -- tests/{app,core,ui,machine,kernels,profiler,pipeline,workers} --ignore tests/app/test_tpu_magic.py
"$env/bin/python" -m pytest "$@"
