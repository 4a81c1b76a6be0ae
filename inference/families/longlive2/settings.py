"""LongLive 2.0's `model` keys and their checks. Importing this does not load torch."""

from dataclasses import dataclass

from inference.errors import require
from inference.families.wan.settings import WanSampler, WanSettings

FIRST_SHARE = 0.999
"""The share of noise at the first step, before the shift. It is below 1, so that UniPC's logarithms exist."""
UNUSED_KEYS: tuple[tuple[str, object], ...] = (
    ("steps", []),
    ("first_steps", None),
    ("refine", False),
    ("global_sink", True),
    ("sink_decay", None),
)
"""The keys of Wan's sampler that have no meaning here, each with the only value that it can have."""


@dataclass
class LongLive2Sampler(WanSampler):
    """The `model.sampler` keys. There is no list of steps, only their number."""

    def sigmas(self, count: int, is_first: bool = False, strength: float = 1) -> tuple[float, ...]:
        return tuple(self._shifted(strength * FIRST_SHARE * (1 - step / count)) for step in range(count))

    def check_steps(self, count: int) -> None:
        for key, only in UNUSED_KEYS:
            require(
                getattr(self, key) == only,
                f"model.sampler.{key}={getattr(self, key)} has no meaning for LongLive 2.0, whose solver takes "
                "num_inference_steps even steps and never refreshes its history. Leave it out.",
            )
        block, window = self.block_frames, self.window_frames
        require(
            window is None or (window % block == 0 and self.sinks in (0, block)),
            f"LongLive 2.0's window holds whole blocks of {block}, and it has window_frames={window} and sink_frames="
            f"{self.sinks}. Set model.sampler.window_frames to a multiple of {block}, and sink_frames to {block} or 0.",
        )


@dataclass(kw_only=True)
class LongLive2Settings(WanSettings):
    """The `model` keys of LongLive 2.0. docs/longlive2.md describes them."""

    implementation = "inference.families.longlive2.family.LongLive2"
    transition_words = "The scene transitions. "

    sampler: LongLive2Sampler
    tiny_vae: str
    """The file that `vae=tiny` takes for this model's latents."""
    released_config: str | None = "builtin://wan22/config.json"
    """The sizes of Wan 2.2 TI2V-5B, which the released checkpoint does not hold."""

    def accepted_steps(self, wanted: int) -> int:
        return wanted
