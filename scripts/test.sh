#!/usr/bin/env bash
# Set up with the development extras, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh dev
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
