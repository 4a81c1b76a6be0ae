#!/usr/bin/env bash
# Set up with the development extras, and run the quick tests, which include every parity case.
# Arguments go to pytest: `-m slow` runs the other tests, and `-m ""` runs all.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh dev
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow" "$@"
