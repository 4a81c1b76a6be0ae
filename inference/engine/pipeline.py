"""Text encoder -> denoiser -> VAE decoder."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.config.compose import compose, instantiate
from inference.core.coders import TextEncoder, VideoCodec
from inference.core.family import Inputs
from inference.core.noise import Noise, draw_whole
from inference.core.run import Denoiser
from inference.core.settings import Settings
from inference.engine.files import Files
from inference.engine.generation import Generation
from inference.engine.loop import Sampler
from inference.engine.output import Output
from inference.engine.preparing import check_attention
from inference.engine.request import Prompt, Request, make_request
from inference.engine.resume import ResumeFolder
from inference.engine.stage_cache import StageCache
from inference.errors import require, require_choice
from inference.kv.compressor import KVCompressor
from inference.parallel.single import OneProcess
from inference.planning.check import check_fits, naming_remedies, this_machine
from inference.planning.cpu import warn_of_cpu
from inference.planning.job import PROMPT_ROWS, Job
from inference.reuse.policy import ReusePolicy


class Pipeline:
    """Keeps no state of a call, so it can be called again and again. Weights load at first use."""

    def __init__(
        self,
        settings: Settings,
        *,
        overrides: Sequence[str] = (),
        stages: StageCache | None = None,
        reuse: ReusePolicy | None = None,
        kv: KVCompressor | None = None,
        text_encoder: TextEncoder | None = None,
        vae: VideoCodec | None = None,
        denoiser: Denoiser | None = None,
    ) -> None:
        self.settings, self.overrides, self.stages = settings, tuple(overrides), stages or StageCache()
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
        settings.family.check_files()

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
            switches=tuple(request.prompt_chunks[1:]),
            prompt_rows=max((rows.shape[1] for _, rows in request.prompt_embeds), default=PROMPT_ROWS),
            encodes_text=not request.prompt_embeds and "text_encoder" not in self.objects,
            uses_vae=uses_vae and "vae" not in self.objects,
            keeps_frames=output == "np",
            on_gpu=self.device.type != "cpu",
            ranks=self.parallel.ranks,
            shares_memory=self.device.type == "mps",
            capability=torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else None,
            denoiser_loaded=self._denoiser is not None,
        )

    def _files(self, job: Job) -> Files:
        used = {"text_encoder": job.encodes_text and self.parallel.rank == 0, "vae": job.uses_vae}
        used["denoiser"] = not job.denoiser_loaded
        return Files(job.settings, [stage for stage, is_used in used.items() if is_used])

    def encode_prompts(self, prompts: Sequence[str]) -> list[Tensor]:
        """With one load of the text encoder, which then remembers them: later calls do not load it for these."""
        family = self.settings.family
        return self.text_encoder.encode(list(map(family.clean_prompt, prompts)), self.settings.geometry.text_rows)

    def _inputs(self, request: Request) -> Inputs:
        settings, geometry = request.settings, request.settings.geometry
        rows = [embeds[0] for _, embeds in request.prompt_embeds]
        rows = rows or self.text_encoder.encode(request.cleaned, geometry.text_rows)
        prefix = None if request.prefix_latents is None else request.prefix_latents[0].to(self.device, torch.float32)
        if request.pixels is not None:
            prefix = self.vae.encode(torch.tensor(request.pixels, device=self.device))
        whole = None if request.latents is None else request.latents[0]
        if whole is None and settings.whole_noise:
            whole = draw_whole(settings.seed, request.noise_shape, self.device)
        shape = geometry.latent_shape(geometry.chunk_frames)
        noise = Noise(settings.seed, shape, self.device, whole, request.first_noised)
        return Inputs(list(zip(request.prompt_chunks, rows, strict=True)), noise, prefix, request.renoise)

    def _generation(self, request: Request, chunks: int, output: str, resume: ResumeFolder | None = None) -> Generation:
        job = self._job(request, chunks, output)
        request.settings.family.check_call(job.timeline, request.renoise)
        job.check()
        if request.settings.check_memory and self.device.type != "meta" and "denoiser" not in self.objects:
            check_fits(job, this_machine(self.device))
        if "denoiser" not in self.objects and self.parallel.rank == 0:
            warn_of_cpu(job)
        self._files(job).ensure(self.stages)
        with naming_remedies(job):
            inputs = self._inputs(request)  # first, so that the text encoder is freed before the DiT loads
            sampler = Sampler(job, self.parallel.share_denoiser(self.denoiser), inputs)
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
