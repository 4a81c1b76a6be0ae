"""What `magiflow check` runs for MAGI-1: nano, against results that `scripts/check_cases.py` stored."""

from types import MappingProxyType

from safetensors.torch import load_file

from inference.core.case import CheckCase
from inference.core.resources import bundled

CASES_FILE = "check/magi.safetensors"
OVERRIDES = MappingProxyType(
    {
        "nano, one pass": ("model=nano", "num_frames=24", "num_inference_steps=8"),
        "nano, guided": ("model=nano_base", "num_frames=16", "num_inference_steps=4"),
    }
)
TOLERANCES = MappingProxyType({"float32": 1e-3, "bfloat16": 0.03, "fp8": 0.1, "int8": 0.06, "int4": 0.2})


def stored_cases() -> list[CheckCase]:
    stored = load_file(bundled("assets") / CASES_FILE)
    return [
        CheckCase(
            name,
            overrides,
            {"prompt_embeds": stored["prompt_embeds"], "latents": stored[f"{name}.noise"].float()},
            stored[f"{name}.latents"],
            TOLERANCES,
            stored.get(f"{name}.frames"),
        )
        for name, overrides in OVERRIDES.items()
    ]
