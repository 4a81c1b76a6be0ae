"""A container's limits, on made-up copies of /proc and /sys."""

from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import inference
from inference.support.host_memory import host_memory_bytes

GB = 10**9
NO_LIMIT = 9223372036854771712
MACHINES = {
    "no Linux": (None, {}, 72),
    "no limit": ("0::/", {"memory.max": "max"}, 72),
    "Docker": ("0::/", {"memory.max": 4 * GB, "memory.swap.max": GB}, 5),
    "a job's step": ("0::/job/a:b", {"job/memory.max": 4 * GB, "job/a:b/memory.max": "max"}, 12),
    "a limit above the machine's": ("0::/", {"memory.max": 99 * GB, "memory.swap.max": 0}, 64),
    "version 1": ("5:cpu:/x\n4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": 4 * GB}, 12),
    "version 1 with swap": ("4:memory:/a", {"memory/a/memory.memsw.limit_in_bytes": 6 * GB}, 6),
    "version 1 without a limit": ("4:memory:/", {"memory/memory.limit_in_bytes": NO_LIMIT}, 72),
}


def make_machine(root, groups, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    if groups:
        files["proc/self/cgroup"] = groups
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize("machine", MACHINES)
def test_the_least_limit_counts(tmp_path, monkeypatch, machine):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=8 * GB))
    groups, limits, expected = MACHINES[machine]
    make_machine(tmp_path, groups, limits)
    assert host_memory_bytes(tmp_path) == expected * GB


def test_a_call_is_refused_in_a_small_container(tmp_path, monkeypatch):
    make_machine(tmp_path, "0::/", {"memory.max": 10**8, "memory.swap.max": 0})
    monkeypatch.setattr("inference.planning.check.host_memory_bytes", partial(host_memory_bytes, tmp_path))
    with pytest.raises(inference.InputError, match="of host memory, and there are 100 MB"):
        inference.load("device=cpu", "progress=false")("a red circle moves right")
