"""Text encoder -> denoiser -> VAE decoder."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from inference.checkpoint.locate import is_remote, special_tokens_file
from inference.config.compose import compose, instantiate
from inference.core.coders import TextEncoder, VideoCodec
from inference.core.noise import Noise, draw_whole
from inference.core.run import Denoiser
from inference.core.settings import Settings
from inference.engine.generation import Generation
from inference.engine.loop import Sampler
from inference.engine.output import Output
from inference.engine.preparing import check_attention
from inference.engine.request import Prompt, Request, make_request
from inference.engine.resume import ResumeFolder
from inference.engine.stage_cache import Stages
from inference.errors import require, require_choice
from inference.families.magi.captions import Captions, SpecialTokens
from inference.families.magi.tiling import TiledVAE
from inference.kv.cache import KVCache
from inference.kv.compressor import KVCompressor
from inference.parallel.single import OneProcess
from inference.planning.check import check_fits, naming_remedies, this_machine
from inference.planning.job import PROMPT_ROWS, Job
from inference.planning.job import schedule_for as schedule_for
from inference.reuse.policy import ReusePolicy


class Pipeline:
    """Keeps no state of a call, so it can be called again and again. Weights load at first use."""

    def __init__(
        self,
        settings: Settings,
        *,
        overrides: Sequence[str] = (),
        stages: Stages | None = None,
        reuse: ReusePolicy | None = None,
        kv: KVCompressor | None = None,
        text_encoder: TextEncoder | None = None,
        vae: VideoCodec | None = None,
        denoiser: Denoiser | None = None,
    ) -> None:
        self.settings, self.overrides, self.stages = settings, tuple(overrides), stages or Stages()
        objects = {"reuse": reuse, "kv": kv, "text_encoder": text_encoder, "vae": vae, "denoiser": denoiser}
        self.objects: dict[str, Any] = {name: given for name, given in objects.items() if given is not None}
        self.reuse: ReusePolicy = reuse or instantiate(settings.reuse)
        self.kv: KVCompressor = kv or instantiate(settings.kv)
        require(isinstance(self.reuse, ReusePolicy), f"reuse={self.reuse!r} must be a ReusePolicy.")
        require(isinstance(self.kv, KVCompressor), f"kv={self.kv!r} must be a KVCompressor.")
        self.parallel: OneProcess = instantiate(settings.parallel)
        self.device = self.parallel.start(settings)
        check_attention(settings, self.kv, self.device)
        self.text_encoder = self.parallel.share_text_encoder(text_encoder or self.stages.text_encoder(settings))
        self.vae = self.parallel.share_vae(vae or self.stages.vae(settings))
        self._denoiser = denoiser
        if not is_remote(settings.model.special_tokens or ""):
            _ = self._special  # a local file is checked at once; a download waits for the memory check

    @cached_property
    def _special(self) -> SpecialTokens | None:
        model = self.settings.model
        if not (model.flags and model.special_tokens):
            return None
        path = special_tokens_file(model.special_tokens, self.settings.cache_dir)
        return SpecialTokens.read(path, model.shape.caption_channels)

    @property
    def denoiser(self) -> Denoiser:
        if self._denoiser is None:
            self._denoiser = self.stages.denoiser(self.settings, self.device)
        return self._denoiser

    def variant(self, *overrides: str, **objects: Any) -> "Pipeline":
        """A pipeline with further overrides or objects, which shares every stage that they leave unchanged.

        A new choice for a group, such as `reuse=teacache`, also drops earlier overrides inside that group.
        """
        chosen = {override.partition("=")[0] for override in overrides}
        inside = tuple(f"{group}." for group in chosen)
        kept = [override for override in self.overrides if not override.lstrip("+~").startswith(inside)]
        objects = {name: given for name, given in self.objects.items() if name not in chosen} | objects
        merged = [*kept, *overrides]
        return Pipeline(compose(merged), overrides=merged, stages=self.stages, **objects)

    def _job(self, request: Request, chunks: int, output: str) -> Job:
        uses_vae = output != "latent" or request.pixels is not None
        return Job(
            request.settings,
            self.reuse,
            self.kv,
            chunks,
            request.prefix_length,
            prompt_rows=PROMPT_ROWS if request.prompt_embeds is None else request.prompt_embeds.shape[1],
            encodes_text=request.prompt_embeds is None and "text_encoder" not in self.objects,
            vae=self.vae.shape if uses_vae and isinstance(self.vae, TiledVAE) and "vae" not in self.objects else None,
            keeps_frames=output == "np",
            on_gpu=self.device.type != "cpu",
            ranks=self.parallel.ranks,
        )

    def _sampler(self, request: Request, job: Job) -> Sampler:
        settings, model = request.settings, request.settings.model
        schedule, special = job.schedule, self._special
        denoiser = self.parallel.share_denoiser(self.denoiser)
        if request.prompt_embeds is not None:
            prompts = [(0, request.prompt_embeds[0])]
        else:
            rows = self.text_encoder.encode(request.cleaned, model.shape.caption_max_length)
            prompts = [(request.chunk_at(cue.seconds), row) for cue, row in zip(request.cues, rows, strict=True)]
        null, width = denoiser.null_caption(), model.sampler.chunk_width
        captions = Captions(prompts, null, special, model.flags, request.chunks, model.shape.caption_max_length)

        prefix = None if request.prefix_latents is None else request.prefix_latents[0].to(self.device, torch.float32)
        if request.pixels is not None:
            prefix = self.vae.encode(torch.tensor(request.pixels, device=self.device))
        whole = None if request.latents is None else request.latents[0]
        if whole is None and settings.whole_noise:
            whole = draw_whole(settings.seed, request.latent_shape(request.chunks * width), self.device)
        noise = Noise(settings.seed, request.latent_shape(width), self.device, whole)
        return Sampler(denoiser, model.shape, schedule, self.reuse, KVCache(self.kv, settings), captions, noise, prefix)

    def _generation(self, request: Request, chunks: int, output: str, resume: ResumeFolder | None = None) -> Generation:
        job = self._job(request, chunks, output)
        if request.settings.check_memory and self.device.type in ("cpu", "cuda") and "denoiser" not in self.objects:
            check_fits(job, this_machine(self.device))
        with naming_remedies(job):
            sampler = self._sampler(request, job)
        shown = request.settings.progress and self.parallel.rank == 0
        return Generation(request, job, sampler, self.vae, self.objects, shown, resume)

    def stream(
        self, prompt: Prompt | None = None, *, resume: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> Generation:
        """Iterate over the result for each finished chunk's frames. Memory does not grow with the length.

        `resume` is a folder in which state is saved as it goes, and from which a stopped run carries on.
        """
        request = make_request(self.settings, prompt, **arguments)
        folder = None if resume is None else ResumeFolder(resume, request, self.objects, self.parallel.rank)
        return self._generation(request, request.settings.chunks_from(request.first_returned), "stream", folder)

    def __call__(self, prompt: Prompt | None = None, *, output_type: str = "np", **arguments: Any) -> Output:
        """Arguments: image, video, height, width, num_frames, num_inference_steps, seed, prompt_embeds,
        latents (the starting noise) and prefix_latents. `output_type="latent"` leaves out the decoding.
        """
        require_choice("output_type", output_type, ("np", "latent"))
        request = make_request(self.settings, prompt, **arguments)
        generation = self._generation(request, request.chunks, output_type)
        latents, frames = [], []
        for latent in generation.latents():
            latents.append(latent.cpu())
            if output_type == "np":
                frames.append(generation.decode(latent))
        return Output(
            frames=np.concatenate(frames) if frames else None,
            latents=torch.cat(latents, dim=1)[None],
            stats=generation.stats,
            record=generation.record,
            kept_tokens=generation.kept_tokens,
        )
