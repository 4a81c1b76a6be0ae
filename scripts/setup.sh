#!/bin/sh
# Make .venv and install magiflow in it. Arguments are extras, such as dev or onnx.
# PYTHON names the interpreter (3.11 to 3.13), and TORCH the torch requirement.
# docs/released-models.md has the same steps for Windows.
set -eu
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
extras=$(IFS=,; echo "$*")
.venv/bin/pip install --quiet "${TORCH:-torch==2.13.0}"
case ",$extras," in *,flash,*)
    # Its build imports torch, which pip's isolated environment lacks.
    .venv/bin/pip install --quiet ninja packaging psutil setuptools wheel
    .venv/bin/pip install --quiet --no-build-isolation 'flash-attn>=2.6'
esac
.venv/bin/pip install --quiet --editable ".${extras:+[$extras]}"
