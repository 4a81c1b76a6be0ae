"""A Mac's GPU has no float64. Fake tensors show what would be made there."""

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from inference.families.wan.dit import StemAndHead
from inference.families.wan.rotary import rotary_table
from inference.families.wan.shape import WanShape


def test_positions_and_times_need_no_float64_on_the_device():
    made, mac = set(), torch.device("mps:0")

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                made.add((result.device.type, result.dtype))
            return result

    stem = StemAndHead(WanShape(dim=24)).requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = {name: torch.empty(tensor.shape, device=mac) for name, tensor in stem.state_dict().items()}
        stem.load_state_dict(fake, assign=True)
        with Recording():
            results = rotary_table(12, 3, (3, 2, 2), mac), stem.condition(750.0)[0]
    assert {dtype for device, dtype in made if device == "mps"} == {torch.float32}
    assert [result.device.type for result in results] == ["mps", "mps"]
