#!/usr/bin/env bash
# Make .venv and install magiflow in it. Arguments are extras, such as dev or onnx.
# PYTHON names the interpreter (3.11 to 3.13), and TORCH the torch requirement.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
extras=$(IFS=,; echo "$*")
.venv/bin/pip install --quiet "${TORCH:-torch==2.13.0}"
.venv/bin/pip install --quiet --editable ".${extras:+[$extras]}"
