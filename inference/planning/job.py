"""A generation as the planner sees it: sizes and choices, without weights or inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from inference.config.compose import instantiate, target_of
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
        alone_run = self.settings.alone_run and bool(self.reuse.alone_runs)
        return Timeline(self.chunks, self.prefix, self.switches, self.kv.sees_all, alone_run)

    @cached_property
    def schedule(self) -> Schedule:
        return self.settings.family.schedule(self.timeline)

    @property
    def counting_attention(self) -> Any:
        """The attention, if it declares `pairs` and so does not compute them all."""
        return instantiate(self.settings.attention) if hasattr(target_of(self.settings.attention), "pairs") else None

    def _check_layers(self) -> None:
        name, layers = type(self.reuse).__name__, self.settings.geometry.layers
        skippable = self.reuse.skippable_layers(layers)
        by_graph = not getattr(target_of(self.settings.denoiser), "attends_through_cache", True)
        if skippable:
            stretch = skippable.step == 1 and skippable.start >= 0 and skippable.stop <= layers
            require(stretch, f"{name}.skippable_layers gave {skippable}. Return a stretch of range({layers}).")
            require(not self.reuse.runs_subsets, f"{name} skips both tokens and layers. Skip one or the other.")
            require(self.reuse.clean_runs, f"{name} skips layers, so it needs clean runs. Set reuse.clean_runs=true.")
            require(not by_graph, f"{name} skips layers, and denoiser=onnx runs them as one. Use denoiser=torch.")
            require(self.ranks == 1, f"{name} skips layers, which ranks would decide apart. Use parallel=none.")
        allocation = f"kv.allocation={self.kv.allocation}"
        require(not (by_graph and self.kv.allocation != "even"), f"{allocation} needs denoiser=torch, or use even.")
        require(not (self.ranks > 1 and self.kv.mixes_heads), f"{allocation} needs all heads. Use parallel=none.")

    def check(self) -> None:
        """Refuse methods that cannot work with this model and schedule."""
        check_reuse(self.settings, self.reuse)
        self.reuse.check(self.schedule.clock)
        self.kv.check(self.settings)
        self._check_layers()


def check_reuse(settings: Settings, reuse: ReusePolicy) -> None:
    for name, flag in (("clean_runs", reuse.clean_runs), ("alone_runs", reuse.alone_runs)):
        require(isinstance(flag, int | None), f"reuse.{name}={flag} must be true or false.")
    require(
        not reuse.skips_steps or settings.family.takes_euler_steps,
        f"{type(reuse).__name__} skips steps, and {settings.model.name} adds fresh noise at each, so "
        "nothing can stand in for one. Use reuse=none, or fewer steps.",
    )


def job_for(settings: Settings, start: str = "text") -> Job:
    """What `generate` would do on some GPU, starting from text, an image or a video."""
    prefix = int(start == "image")
    if start == "video":
        prefix = settings.geometry.latent_frames(settings.family.usable_prefix(settings.prefix_frames))
    chunks = settings.chunks_from(prefix if start == "video" else 0)
    return Job(settings, instantiate(settings.reuse), instantiate(settings.kv), chunks, prefix, uses_vae=True)


def on_device(job: Job, device: torch.device) -> Job:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return replace(job, on_gpu=device.type != "cpu", shares_memory=device.type == "mps", capability=capability)
