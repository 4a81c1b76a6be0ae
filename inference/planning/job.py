"""A generation as the planner sees it: sizes and choices, without weights or inputs."""

from dataclasses import dataclass

from inference.core.settings import Settings
from inference.engine.loop import clock_of
from inference.families.magi.schedule import Schedule
from inference.families.magi.vae import VaeShape
from inference.kv.compressor import KVCompressor
from inference.reuse.policy import ReusePolicy

PROMPT_ROWS = 64


def schedule_for(settings: Settings, reuse: ReusePolicy, kv: KVCompressor, chunks: int, prefix: int = 0) -> Schedule:
    """For so many chunks, the first `prefix` latent frames being given. Refuses what cannot work."""
    sampler, alone_run = settings.model.sampler, settings.alone_run and reuse.alone_runs
    prefix_chunks = prefix // sampler.chunk_width
    schedule = Schedule(sampler, settings.num_inference_steps, chunks, prefix_chunks, kv.sees_all, alone_run)
    reuse.check(clock_of(schedule))
    kv.check(settings)
    return schedule


@dataclass(frozen=True)
class Job:
    settings: Settings
    reuse: ReusePolicy
    kv: KVCompressor
    chunks: int
    prefix: int = 0
    """Latent frames given by an image or a video."""
    prompt_rows: int = PROMPT_ROWS
    encodes_text: bool = True
    vae: VaeShape | None = None
    """None if nothing is decoded, or by a VAE of the user's own."""
    keeps_frames: bool = False
    """Whether the whole video is returned at once, rather than streamed."""
    on_gpu: bool = True
    ranks: int = 1

    @property
    def schedule(self) -> Schedule:
        return schedule_for(self.settings, self.reuse, self.kv, self.chunks, self.prefix)

    @property
    def caption_rows(self) -> int:
        """The prompt's rows and the special tokens before them."""
        model = self.settings.model
        return min(self.prompt_rows + len(set(model.flags) - {"NEG_PROMPT"}), model.shape.caption_max_length)
