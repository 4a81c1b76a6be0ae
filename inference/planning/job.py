"""A generation as the planner sees it: sizes and choices, without weights or inputs."""

from dataclasses import dataclass
from functools import cached_property

from inference.core.schedule import Schedule, Timeline
from inference.core.settings import Settings
from inference.errors import require
from inference.kv.compressor import KVCompressor
from inference.reuse.policy import ReusePolicy

PROMPT_ROWS = 64


@dataclass(frozen=True)
class Job:
    settings: Settings
    reuse: ReusePolicy
    kv: KVCompressor
    chunks: int
    prefix: int = 0
    """Latent frames given by an image or a video."""
    switches: tuple[int, ...] = ()
    """The chunks at which a new prompt starts."""
    prompt_rows: int = PROMPT_ROWS
    encodes_text: bool = True
    uses_vae: bool = False
    """Whether the VAE that the settings name is run."""
    keeps_frames: bool = False
    """Whether the whole video is returned at once, rather than streamed."""
    on_gpu: bool = True
    ranks: int = 1
    shares_memory: bool = False
    """Whether the GPU's memory is the host's, as on a Mac."""
    capability: tuple[int, int] | None = None
    """The card's compute capability, if it is known."""
    denoiser_loaded: bool = False
    """Whether an earlier call has loaded the DiT. Otherwise the text encoder is freed before it loads."""

    @property
    def timeline(self) -> Timeline:
        alone_run = self.settings.alone_run and self.reuse.alone_runs
        return Timeline(self.chunks, self.prefix, self.switches, self.kv.sees_all, alone_run)

    @cached_property
    def schedule(self) -> Schedule:
        return self.settings.family.schedule(self.timeline)

    def check(self) -> None:
        """Refuse methods that cannot work with this model and schedule."""
        require(
            self.settings.family.takes_euler_steps or not self.reuse.skips_steps,
            f"{type(self.reuse).__name__} skips steps, and {self.settings.model.name} adds fresh noise at each, so "
            "nothing can stand in for one. Use reuse=none, or fewer steps.",
        )
        self.reuse.check(self.schedule.clock)
        self.kv.check(self.settings)
