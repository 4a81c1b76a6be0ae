#!/usr/bin/env bash
# Run the tests that need a GPU, then time sampled steps of the benchmark, in under 10 minutes together.
# --whole runs every step of the benchmark instead, with no time limit. Other arguments are its overrides.
# Set up with `scripts/setup.sh dev` first, or name another interpreter in PYTHON.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
deadline=$((SECONDS + 585))
status=0

stage() { # name, seconds (0 for no limit), command
    timeout --foreground --kill-after=5 "$2" "${@:3}"
    case $? in
        0) ;;
        124 | 137) echo "Stopped the $1 after $2 s. Run them alone: ${*:3}" >&2; status=1 ;;
        *) status=1 ;;
    esac
}

stage tests 240 "$python" -m pytest --quiet -m cuda
stage "sparse timings" 60 "$python" -m scripts.benchmark_sparse
limit=$((deadline - SECONDS))
[[ " $* " == *" --whole "* ]] && limit=0
stage timings "$limit" "$python" -m scripts.benchmark_gpu "$@"
exit $status
