"""Causal Wan as the engine sees it."""

import html
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from inference.core.case import CheckCase
from inference.core.cost import Cost
from inference.core.denoiser import Denoiser
from inference.core.family import Family, Inputs
from inference.core.layout import TensorSource
from inference.core.schedule import Schedule, Timeline
from inference.core.settings import Settings
from inference.errors import require, warn
from inference.families.wan import dit_files
from inference.families.wan.cases import stored_cases
from inference.families.wan.diffusion import WanDiffusion
from inference.families.wan.layout import WanLayout
from inference.families.wan.schedule import WanSchedule
from inference.families.wan.settings import WanBasedSettings, WanSettings
from inference.support.remote import HubFiles
from inference.support.vocabulary import warn_of_unknown_words, words_of


@dataclass(frozen=True)
class WanCost(Cost):
    """The cost of a plain layer, plus cross-attention over the padded prompt."""

    lanes: int
    """Each lane has a caption of its own: the prompt, or the negative prompt."""

    @property
    def weights_after_attention(self) -> int:
        return super().weights_after_attention + 2 * self.geometry.width**2

    def caption_rows(self, kind: str, prompt_rows: int) -> int:
        return self.geometry.text_rows

    def captions_held(self, chunks: int, prompt_rows: int) -> int:
        return self.lanes * self.geometry.text_rows

    def slab_tokens(self, tokens: int) -> int:
        """A refresh goes block by block, and a synchronous segment frame by frame."""
        g = self.geometry
        return min(tokens, g.chunk_tokens if g.overlap_frames is None else g.frame_tokens)

    def layer_bytes(self, tokens: int, runs: int, attention: float, linear: Callable[[int], int]) -> float:
        """Return the most bytes of a layer's temporaries.

        Each term stands for a tensor of the uncompiled code.
        """
        g = self.geometry
        slab, row = self.slab_tokens(tokens), g.width * g.itemsize
        attending = 3 * slab * row + attention
        updating = (2 * tokens + 2 * slab) * row + 2 * slab * g.mlp_width * g.itemsize + linear(slab)
        # Four projections, in slabs and whole, less the joined K/V that `plan` adds and that are not yet made.
        joining = (slab < tokens) * (8 - 2) * tokens * row
        return max(attending, updating, joining)


class WanBased(Family):
    """A family with Wan's transformer, files and text encoder. A subclass adds its sampler."""

    noises_prefix = False
    runs_token_subsets = True
    moves_keys = True
    released_itemsize = 4
    """The bytes of each parameter in the released transformer's file."""
    settings: Settings
    model: WanBasedSettings

    @property
    def cost(self) -> WanCost:
        return WanCost(self.settings.geometry, self.lanes)

    def clean_prompt(self, prompt: str) -> str:
        import ftfy

        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        if self.model.vocabulary:  # a small model's tokenizer has no capitals or punctuation
            cleaned = " ".join(words_of(cleaned))
            warn_of_unknown_words(cleaned, self.model.vocabulary)
        require(cleaned, f"Nothing is left of the prompt {prompt[:80]!r} after cleaning. Describe the video in words.")
        return cleaned

    @property
    def layout(self) -> WanLayout:
        return WanLayout(self.model.shape)

    def remote_weights(self) -> list[HubFiles]:
        size = self.released_itemsize * sum(math.prod(spec.shape) for spec in self.layout.tensors(torch.float32))
        remote = dit_files.remote_weights(self.model, self.settings.loras)
        return [replace(files, size=size) if files.key == "model.weights" else files for files in remote]

    def open_weights(self) -> TensorSource:
        return dit_files.open_weights(self.model, self.settings.loras)

    def config_files(self) -> list[Path]:
        return [self.model.config_path] if self.model.config_path else []

    def one_layer(self) -> Settings:
        return replace(self.settings, model=replace(self.model, layers=1))


class Wan(WanBased):
    """Causal fine-tunes of Wan 2.1: one block at a time, in a few steps with fresh noise between them.

    Self-Forcing (arXiv 2506.08009), Causal Forcing (arXiv 2602.02214) and LongLive (arXiv 2509.22622).
    """

    takes_euler_steps = False
    steerable = True
    restyles = True
    has_steady_passes = True
    schedule_class = WanSchedule
    diffusion_class = WanDiffusion
    model: WanSettings

    def schedule(self, timeline: Timeline) -> WanSchedule:
        name, block = self.model.name, self.model.sampler.block_frames
        require(
            timeline.prefix_frames % block == 0 or timeline.prefix_frames == self.image_frames == 1,
            f"prefix_latents has {timeline.prefix_frames} frames. {name} continues whole blocks: "
            f"give a multiple of {block}.",
        )
        require(
            timeline.chunks > timeline.prefix_frames // block,
            f"num_frames={self.settings.num_frames} is the image alone. Ask for at least 2.",
        )
        refines = self.model.sampler.refining_noise > 0
        require(
            timeline.clean_runs or not refines,
            "model.sampler.refine is done by the clean pass, which reuse.clean_runs=false leaves out. "
            "Add model.sampler.refine=false.",
        )
        return self.schedule_class(
            sampler=self.model.sampler,
            steps=self.settings.num_inference_steps + refines,
            chunks=timeline.chunks,
            prefix_chunks=timeline.prefix_frames // block,
            switches=timeline.switches,
            steerable=timeline.steerable,
            sees_all=timeline.sees_all,
            cuts=timeline.cuts,
        )

    def diffusion(self, schedule: Schedule, denoiser: Denoiser, inputs: Inputs) -> WanDiffusion:
        return self.diffusion_class(schedule, inputs, self.model.shape.text_len)

    @property
    def positions(self) -> str:
        return self.model.sampler.positions

    @property
    def trained_frames(self) -> int | None:
        trained = self.model.trained_frames
        return None if trained is None else max(trained, self.model.sampler.window_frames or 0)

    @property
    def history_frames(self) -> int:
        sampler = self.model.sampler
        if sampler.window_frames is None:
            return super().history_frames
        return max(sampler.block_frames, sampler.window_frames - sampler.block_frames)

    @property
    def sink_frames(self) -> int:
        return self.model.sampler.sinks

    @property
    def image_frames(self) -> int:
        """The frames of a first block. An image alone in a block of noise is not followed."""
        geometry = self.settings.geometry
        return geometry.pixel_frames(geometry.chunk_frames)

    def usable_prefix(self, frames: int) -> int:
        geometry = self.settings.geometry
        least = geometry.pixel_frames(geometry.chunk_frames)
        require(
            frames >= least,
            f"{self.model.name} continues at least {least} frames at {self.settings.fps} fps, and has {frames}. "
            f"Give a longer clip, with prefix_frames={least} or more.",
        )
        return frames - (frames - least) % geometry.chunk_pixel_frames

    def renoise_shape(self, timeline: Timeline) -> list[int] | None:
        geometry = self.settings.geometry
        steps = max(self.settings.num_inference_steps, len(self.model.sampler.first_steps or ()))
        return [steps - 1, 1, *geometry.latent_shape(timeline.chunks * geometry.chunk_frames - timeline.prefix_frames)]

    def check_call(self, timeline: Timeline, renoise: Tensor | None) -> None:
        super().check_call(timeline, renoise)
        geometry, trained = self.settings.geometry, self.model.trained_frames
        frames = timeline.chunks * geometry.chunk_frames
        if trained is not None and frames > trained and (drift := self._cause_of_drift(timeline)):
            warn(
                f"{self.model.name} was made for up to {geometry.pixel_frames(trained)} frames, any prefix included. "
                f"Past that the picture may drift, because {drift}."
            )

    def _cause_of_drift(self, timeline: Timeline) -> str | None:
        """Return what these settings do to invite drift in a long video, with its cure."""
        sampler = self.model.sampler
        if timeline.forgets_start:
            return "the window has no sinks. Add kv.sinks=1, with a kv.budget of at least 2"
        if not timeline.sees_all and sampler.window_frames is not None and not sampler.sinks:
            block = sampler.block_frames
            room = "" if sampler.window_frames >= 3 * block else f", with window_frames={3 * block} or more"
            return f"the window has no sinks. Set model.sampler.sink_frames={block}{room}"
        if timeline.positions == "absolute":
            key = "model.sampler.positions" if sampler.positions == "absolute" else "kv.positions"
            return f"old frames lie further back than any did in training. Set {key}=auto"
        return None

    def check_cases(self) -> list[CheckCase]:
        return stored_cases()
