"""The case that `magiflow check` runs for causal Wan: a small random LongLive, against its authors' own result."""

from types import MappingProxyType

from safetensors.torch import load_file

from inference.core.case import CheckCase
from inference.support.resources import bundled

FOLDER = "check/wan"
TOLERANCES = MappingProxyType({"float32": 1e-3, "bfloat16": 0.03, "fp8": 0.1, "int8": 0.06, "int4": 0.2})


def stored_cases() -> list[CheckCase]:
    """Return one case of eight blocks, with the LoRA, the window, the sinks and two changes of prompt."""
    stored = load_file(bundled("assets") / FOLDER / "tensors.safetensors")
    frames, rows, columns = stored["noise"].shape[2:]
    overrides = (
        "model=longlive",
        *(f"model.{key}=builtin://{FOLDER}" for key in ("config", "weights")),
        "model.lora_alpha=8",
        f"height={8 * rows}",
        f"width={8 * columns}",
        f"num_frames={4 * frames - 3}",
    )
    prompts = [(0, stored["prompt_embeds"]), (21 / 16, stored["prompt_embeds.1"]), (69 / 16, stored["prompt_embeds.2"])]
    arguments = {"prompt_embeds": prompts, "latents": stored["noise"], "renoise": stored["renoise"]}
    return [CheckCase("small LongLive, two switches", overrides, arguments, stored["latents"], TOLERANCES)]
