#!/usr/bin/env bash
# Exercise the CUDA path on Linux without a GPU. Arguments go to pytest.
# It installs a CUDA build of torch (3 GB to download) in .venv-cuda, which takes all else from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pytest ] || scripts/setup.sh dev
[ -x .venv-cuda/bin/pip ] || .venv/bin/python -m venv .venv-cuda
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
borrowed=$(.venv-cuda/bin/python -c "$packages")/dev.pth
rm -f "$borrowed" # while it is there, pip takes .venv's packages for its own
.venv-cuda/bin/pip install --quiet --no-compile torch==2.14.1
.venv/bin/python -c "$packages" > "$borrowed"

export CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE=
.venv-cuda/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 tests/cuda_build "$@"
