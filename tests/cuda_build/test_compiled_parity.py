"""Values, which fake tensors lack: every parity case through the CPU kernels of Inductor, which needs g++."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

DATA = Path(__file__).parents[1] / "data"
CASES = [(family, path.name) for family in ("parity", "wan") for path in sorted((DATA / family / "cases").iterdir())]


@pytest.mark.filterwarnings("ignore:FlowCache starved")
@pytest.mark.parametrize(("family", "name"), CASES)
def test_case(case, wan_case, relative_error, family, name):
    chosen = (wan_case if family == "wan" else case)(name)
    torch.compiler.reset()
    counters.clear()
    latents = chosen.run(chosen.pipeline("compile=true")).latents
    assert counters["stats"]["unique_graphs"] >= 2
    assert not counters["graph_break"]
    assert relative_error(latents, chosen.tensors["latents"]) <= chosen.info["tolerance"]
