"""The `quant` settings and their checks. Nothing here loads torch."""

import math
from dataclasses import dataclass, fields, replace

from inference.core.resources import bundled
from inference.core.settings import MAX_PIXELS, MAX_STEPS, Settings
from inference.errors import require, require_choice, require_whole
from inference.families.magi.shape import TIME_FACTOR
from inference.media.prompts import check_prompt, read_prompts

SCHEMES = ("none", "fp8", "int8", "int4")
CALIBRATION_SIZE = 256
CALIBRATION_CHUNKS = 2


@dataclass(frozen=True)
class QuantOptions:
    scheme: str
    prompts: str | list[str] | None = None
    size: int | None = None
    steps: int = 8
    group_size: int = 64


def quant_options(settings: Settings) -> QuantOptions:
    for key in settings.quant:
        known = key in {field.name for field in fields(QuantOptions)}
        require(known, f"Unknown key 'quant.{key}'. `magiflow config` lists the keys.")
    require_choice("quant.scheme", settings.quant.get("scheme"), SCHEMES)
    options, shape = QuantOptions(**settings.quant), settings.model.shape
    require(
        options.scheme in ("none", "fp8") or not settings.model.fp8,
        f"quant={options.scheme} starts from unquantised weights, and {settings.model.name}'s are FP8. "
        "Choose the model without _quant, or leave out quant=.",
    )
    prompts = [] if options.prompts is None or isinstance(options.prompts, str) else options.prompts
    require(
        isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts),
        f"quant.prompts={options.prompts} must be a file's path or a list of texts. Put quotes around text.",
    )
    require_whole("quant.steps", options.steps, 1, MAX_STEPS)
    if options.size is not None:
        require_whole("quant.size", options.size, 32, math.isqrt(MAX_PIXELS))
        require(options.size % 16 == 0, f"quant.size={options.size} is not a multiple of 16. Use 256, for example.")
    if options.scheme == "int4":
        require_whole("quant.group_size", options.group_size, 2, shape.hidden_size)
        common = math.gcd(shape.hidden_size, 2 * shape.query_width, shape.ffn_hidden_size)
        require(
            common % options.group_size == 0,
            f"quant.group_size={options.group_size} does not divide this model's widths. Use a divisor of {common}.",
        )
    return options


def calibration_prompts(settings: Settings) -> list[str]:
    prompts = quant_options(settings).prompts
    if isinstance(prompts, list):
        for prompt in prompts:
            check_prompt(prompt)
        return prompts
    built_in = bundled("assets") / "calibration" / ("nano.txt" if settings.model.vocabulary else "general.txt")
    return read_prompts(built_in if prompts is None else prompts)


def calibration_settings(settings: Settings) -> Settings:
    """Those of a calibration clip, which owe nothing to the size and steps of the video that is asked for."""
    options, sampler = quant_options(settings), settings.model.sampler
    side = options.size or settings.model.trained_size or CALIBRATION_SIZE
    return replace(
        settings,
        height=side,
        width=side,
        num_frames=CALIBRATION_CHUNKS * TIME_FACTOR * sampler.chunk_width,
        num_inference_steps=math.ceil(options.steps / sampler.step_unit) * sampler.step_unit,
    )
