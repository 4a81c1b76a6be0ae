"""The one description of a call, settled before any weights load. The engine, `plan` and the record all read it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from inference.config.compose import instantiate, target_of
from inference.config.placement import OFFLOAD_KV, placed
from inference.core.components import AttentionBackend, adapt
from inference.core.cue import Cue
from inference.core.denoiser import Denoiser
from inference.core.direction import Direction, cuts_of, switches_of
from inference.core.origin import Origin
from inference.core.schedule import Schedule, Timeline
from inference.core.script import Script
from inference.core.settings import Settings
from inference.errors import require
from inference.given import Given
from inference.kv.amount import read_amount
from inference.kv.compressor import KVCompressor, Native, offloaded
from inference.kv.storage import Storage
from inference.kv.window import Window
from inference.reuse.policy import ReusePolicy

Prompt = str | Sequence[Cue | tuple[float, str]]
"""A prompt is text, or (seconds, text) pairs if it changes."""

PROMPT_ROWS = 64
"""The length of a prompt that `plan` assumes before it is encoded."""
PLANNED_CHUNKS = 10_000
"""The number of chunks that `plan` counts for a video without an end."""
ENDLESS_CHUNKS = 2**40
"""A video without an end is scheduled with so many chunks that its end is never near."""


@dataclass(frozen=True)
class Job:
    """One video to make: its settings, methods, extent and machine. `plan` makes jobs that have no `given`."""

    settings: Settings
    """The pipeline's settings, with the call's size, steps and seed."""
    reuse: ReusePolicy
    kv: KVCompressor
    chunks: int
    """The number of chunks, the prefix's included, or `ENDLESS_CHUNKS`."""
    prefix_frames: int = 0
    """The number of latent frames that an image or a clip gives."""
    directions: tuple[Direction, ...] = (Direction(0, Cue(0.0, None)),)
    """The call's cues, each with the chunk at which it takes over."""
    steerable: bool = False
    """Whether further prompts may be given while the video is made."""
    num_frames: int | None = None
    """The number of frames to return, or None to go on for as long as the caller asks."""
    given: Given = field(default_factory=Given)
    overrides: tuple[str, ...] = ()
    """The overrides from which the pipeline was made, for the record."""
    output_type: str = "stream"
    prompt_rows: int = PROMPT_ROWS
    encodes_text: bool = True
    """Whether the text encoder that the settings name is run."""
    uses_vae: bool = False
    """Whether the VAE that the settings name is run."""
    on_gpu: bool = True
    ranks: int = 1
    shares_memory: bool = False
    """Whether the GPU's memory is the host's, as on a Mac."""
    capability: tuple[int, int] | None = None
    """The card's compute capability, if it is known."""
    denoiser_loaded: bool = False
    """Whether an earlier call has loaded the DiT. Otherwise the text encoder can be freed before it loads."""
    fitted: tuple[str, ...] = ()
    """The overrides that were chosen for keys at `auto`, so that the job fits its machine."""

    @cached_property
    def placed(self) -> Settings:
        return placed(self.settings, self.fitted)

    @property
    def recorded_config(self) -> dict[str, Any]:
        return asdict(replace(self.settings, model=self.given.asked_model or self.settings.model))

    @property
    def endless(self) -> bool:
        return self.chunks == ENDLESS_CHUNKS

    @property
    def keeps_frames(self) -> bool:
        """Whether the whole video is returned at once, and not streamed."""
        return self.output_type not in ("stream", "latent")

    @property
    def overlaps_decoding(self) -> bool:
        """Whether a chunk is decoded while the next is denoised.

        With several in flight, steps are too long for it. A live session must not begin a chunk before its caller has
        seen the last, since a new prompt would then take over later than on a CPU.
        """
        one_at_a_time = self.settings.geometry.chunks_in_flight == 1 and not self.steerable
        return self.on_gpu and not self.shares_memory and self.ranks == 1 and one_at_a_time

    @property
    def sees_all(self) -> bool:
        return not isinstance(self.kv, Native)

    @property
    def positions(self) -> str:
        return self.kv.positions or self.settings.family.positions

    @property
    def slot_frames(self) -> int | None:
        """The most latent frames that a run and its history span, or None if no key of this video is moved for that."""
        most = self.settings.family.trained_frames or ENDLESS_CHUNKS
        is_within = most == ENDLESS_CHUNKS or self.chunks * self.settings.geometry.chunk_frames <= most
        return None if self.positions == "absolute" or (self.positions == "auto" and is_within) else most

    @cached_property
    def storage(self) -> Storage:
        return Storage(offloaded(self.kv) if OFFLOAD_KV in self.fitted else self.kv, self.settings)

    @cached_property
    def timeline(self) -> Timeline:
        frames, geometry = self.skipped_frames + self.settings.num_frames, self.settings.geometry
        return Timeline(
            chunks=self.chunks,
            prefix_frames=self.prefix_frames,
            switches=tuple(switches_of(self.directions[1:])),
            cuts=self.cuts,
            latent_frames=None if self.chunks > geometry.chunks_for(frames) else geometry.latent_frames(frames),
            has_last_image=self.given.last_pixels is not None,
            steerable=self.steerable,
            sees_all=self.sees_all,
            positions=self.positions,
            forgets_start=isinstance(self.kv, Window) and not read_amount("kv.sinks", self.kv.sinks).number,
            clean_runs=bool(self.reuse.clean_runs),
            alone_run=self.settings.alone_run and bool(self.reuse.alone_runs),
        )

    @cached_property
    def schedule(self) -> Schedule:
        return self.settings.family.schedule(self.timeline)

    @cached_property
    def attention(self) -> AttentionBackend:
        """The attention that the settings name, for what it declares. Each session builds its own to compute with."""
        return adapt(instantiate(self.settings.attention), AttentionBackend)

    @property
    def skipped_frames(self) -> int:
        """The number of the prefix's pixel frames that the result leaves out."""
        return self.given.skipped_frames(self.settings.geometry)

    @property
    def origin(self) -> Origin:
        return Origin(0, -self.skipped_frames)

    @property
    def restyles(self) -> bool:
        return self.settings.strength is not None

    @property
    def cuts(self) -> tuple[int, ...]:
        return cuts_of(self.directions)

    @property
    def texts(self) -> list[str]:
        """The texts that the text encoder gets: the prompts, and then the negative prompt."""
        prompts = (text for direction in self.directions for text in (direction.cleaned, direction.opening_text))
        return [text for text in (*prompts, self.given.negative) if text is not None]

    @cached_property
    def as_planned(self) -> "Job":
        """The job that `plan` counts for this one. It has an end, and a late change of prompt if one can be given."""
        chunks, directions = self.chunks, self.directions
        if self.endless:
            chunks = self.schedule.prefix_chunks + PLANNED_CHUNKS
        if self.steerable and chunks - 1 > directions[-1].chunk:
            directions = (*directions, Direction(chunks - 1, Cue(0.0, None)))
        if (chunks, directions) == (self.chunks, self.directions):
            return self
        return replace(self, chunks=chunks, directions=directions)

    @property
    def shown_chunks(self) -> int:
        """The number of chunks, the prefix's included, that hold the frames that are returned."""
        if self.num_frames is None:
            return self.chunks
        return self.settings.geometry.chunks_for(self.skipped_frames + self.num_frames)

    def rest(self, script: Script) -> "Job":
        """Return the job of a shot after a cut, which is all the rest of this video as a video by itself."""
        settings, chunks, made = self.settings, self.chunks, script.origin.frame
        if not self.endless:
            settings = replace(settings, num_frames=settings.num_frames - made, seconds=None)
            chunks = settings.chunks_from(0)
        num_frames = None if self.num_frames is None else self.num_frames - made
        return replace(
            self,
            settings=settings,
            chunks=chunks,
            prefix_frames=0,
            directions=tuple(map(Direction.spent, script.directions)),
            num_frames=num_frames,
            given=Given(last_pixels=self.given.last_pixels),
        )

    def check(self) -> None:
        """Refuse methods that cannot work with this model, this schedule, or each other."""
        require(
            not self.restyles or self.settings.family.restyles,
            f"{self.settings.model.name} cannot restyle: its chunks overlap in time, and all take the same steps from "
            "pure noise. Leave out strength to continue the clip, or use a causal Wan model such as model=longlive.",
        )
        check_reuse(self.settings, self.reuse)
        self.reuse.check(self.schedule.clock)
        self.storage.check()
        denoiser = adapt(target_of(self.settings.denoiser), Denoiser)
        self._check_layer_skipping(denoiser)
        self._check_kv_needs(denoiser)

    def _check_layer_skipping(self, denoiser: Denoiser) -> None:
        name, layers = type(self.reuse).__name__, self.settings.geometry.layers
        skippable = self.reuse.skippable_layers(layers)
        if not skippable:
            return
        is_stretch = skippable.step == 1 and skippable.start >= 0 and skippable.stop <= layers
        require(is_stretch, f"{name}.skippable_layers gave {skippable}. Return a stretch of range({layers}).")
        require(not self.reuse.runs_subsets, f"{name} skips both tokens and layers. Skip one or the other.")
        require(self.reuse.clean_runs, f"{name} skips layers, so it needs clean runs. Set reuse.clean_runs=true.")
        require(
            denoiser.attends_through_cache,
            f"{name} skips layers, and denoiser=onnx runs them as one. Use denoiser=torch.",
        )
        require(self.ranks == 1, f"{name} skips layers, which ranks would decide apart. Use parallel=none.")

    def _check_kv_needs(self, denoiser: Denoiser) -> None:
        require(
            self.slot_frames is None or self.settings.family.moves_keys,
            f"{self.settings.model.name} cannot move its keys in time. Leave out kv.positions={self.positions}.",
        )
        if not denoiser.attends_through_cache:
            name, storage = f"The kv method {type(self.kv).__name__}", self.storage
            for need, is_needed in (
                (f"kv.positions={self.positions} needs to move keys", self.slot_frames is not None),
                (f"kv.allocation={self.kv.allocation} needs a mask for each layer", self.kv.allocation != "even"),
                (f"{name} needs each run's queries", storage.needs_layers),
                (f"{name} adds a bias to the logits", self.kv.adds_bias),
                (f"{name} reads each layer's input", storage.reads_hidden),
            ):
                require(
                    not is_needed, f"{need}, which the ONNX graph does not allow. Leave it out, or use denoiser=torch."
                )
        if self.ranks > 1:
            check_heads_can_be_shared(self.storage)


def check_heads_can_be_shared(storage: Storage) -> None:
    """Refuse a kv method that cannot work when each process has only some of the heads."""
    name = type(storage.method).__name__
    require(not storage.mixes_heads, "kv.allocation=heads needs all heads. Use parallel=none.")
    require(
        not storage.needs_all_heads,
        f"The kv method {name} needs all heads in one process. Choose another kv=, or parallel=none.",
    )


def check_reuse(settings: Settings, reuse: ReusePolicy) -> None:
    """Refuse a reuse policy that this model cannot follow at any length."""
    for name, flag in (("clean_runs", reuse.clean_runs), ("alone_runs", reuse.alone_runs)):
        require(isinstance(flag, int | None), f"reuse.{name}={flag} must be true or false.")
    require(
        not reuse.skips_steps or settings.family.takes_euler_steps,
        f"{type(reuse).__name__} skips steps, and {settings.model.name} is distilled to a few, so "
        "nothing can stand in for one. Use reuse=none, or fewer steps.",
    )


def job_for(settings: Settings, start: str = "text") -> Job:
    """Return the job that `generate` would do on some GPU, starting from "text", an "image" or a "video"."""
    given = skipped = 0
    if start == "image":
        settings = replace(settings, model=settings.model.given_images(first=True, last=False))
        given, skipped = settings.family.image_frames, settings.family.image_frames - 1
    elif start == "video" and settings.strength is None:
        given = skipped = settings.family.usable_prefix(settings.prefix_frames)
    prefix_frames = given and settings.geometry.latent_frames(given)
    reuse, kv = instantiate(settings.reuse), instantiate(settings.kv)
    return Job(settings, reuse, kv, settings.chunks_from(skipped), prefix_frames, uses_vae=True)


def describe_device(device: torch.device) -> dict[str, Any]:
    """Return the fields of a `Job` that follow from its device."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return {"on_gpu": device.type != "cpu", "shares_memory": device.type == "mps", "capability": capability}


def on_device(job: Job, device: torch.device) -> Job:
    return replace(job, **describe_device(device))
