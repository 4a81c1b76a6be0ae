"""Text encoder -> denoiser -> VAE decoder."""

import copy
import itertools
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from inference.attention.choosing import check_attention
from inference.config.compose import compose, instantiate
from inference.core.coders import TextEncoder, VideoCodec, require_finite
from inference.core.family import Inputs
from inference.core.noise import Noise, draw_whole
from inference.core.run import Denoiser
from inference.core.settings import RANDOM_SEED, Settings
from inference.engine.arguments import for_each_prompt, is_many, make_request, mark_unshown
from inference.engine.callback import StepEnd
from inference.engine.compiling import compile_for
from inference.engine.files import Files
from inference.engine.generation import Generation
from inference.engine.loop import Sampler
from inference.engine.output import OUTPUT_TYPES, Output, as_type
from inference.engine.request import Prompt, Request
from inference.engine.resume import ResumeFolder, earlier_plan, saved_seed
from inference.engine.stage_cache import Encoded, StageCache
from inference.errors import require, require_choice
from inference.kv.compressor import KVCompressor
from inference.parallel.single import OneProcess
from inference.planning.check import check_fits, naming_remedies, this_machine
from inference.planning.cpu import warn_of_cpu
from inference.planning.job import PROMPT_ROWS, Job, check_reuse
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
        check_reuse(settings, self.reuse)
        self.parallel: OneProcess = instantiate(settings.parallel)
        self.device = self.parallel.start(settings)
        check_attention(instantiate(settings.attention), self.kv, settings.model.dtype, self.device)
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

    def _job(self, request: Request) -> Job:
        uses_vae = request.decodes or request.pixels is not None
        return Job(
            request.settings,
            self.reuse,
            self.kv,
            request.chunks if request.keeps_length else request.settings.chunks_from(request.first_returned),
            request.prefix_length,
            switches=tuple(request.prompt_chunks[1:]),
            prompt_rows=max((rows.shape[1] for _, rows in request.prompt_embeds), default=PROMPT_ROWS),
            encodes_text=bool(request.texts) and "text_encoder" not in self.objects,
            uses_vae=uses_vae and "vae" not in self.objects,
            keeps_frames=request.output_type not in ("stream", "latent"),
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

    def with_encoded(self, texts: Sequence[str]) -> "Pipeline":
        """This pipeline, after one run of the text encoder over the `texts` of any number of requests."""
        pipeline = copy.copy(self)
        pipeline.text_encoder = Encoded(self.text_encoder, texts, self.settings.geometry.text_rows)
        return pipeline

    def weights(self, request: Request) -> dict[str, str]:
        """Fetch and check the request's files. Gives a fingerprint for each stage that it reads from them."""
        files = self._files(self._job(request))
        files.ensure(self.stages)
        stages = sorted({"denoiser", *files.stages} - self.objects.keys())
        return {stage: found for stage in stages if (found := self.stages.fingerprint(stage, self.settings))}

    def _inputs(self, request: Request) -> Inputs:
        settings, geometry = request.settings, request.settings.geometry
        rows = [embeds[0] for _, embeds in request.prompt_embeds]
        if request.texts:
            rows += self.text_encoder.encode(request.texts, geometry.text_rows)
            require_finite("text encoder", *rows)
        negative = rows.pop() if request.negative else None
        prefix = None if request.prefix_latents is None else request.prefix_latents[0].to(self.device, torch.float32)
        if request.pixels is not None:
            prefix = self.vae.encode(torch.tensor(request.pixels, device=self.device))
            require_finite("VAE", prefix)
        whole = None if request.latents is None else request.latents[0]
        if whole is None and settings.whole_noise:
            whole = draw_whole(settings.seed, request.noise_shape, self.device)
        shape = geometry.latent_shape(geometry.chunk_frames)
        noise = Noise(settings.seed, shape, self.device, whole, request.first_noised)
        return Inputs(list(zip(request.prompt_chunks, rows, strict=True)), noise, prefix, request.renoise, negative)

    def check(self, prompt: Prompt | None = None, *, output_type: str = "stream", **arguments: Any) -> Request:
        """A call's arguments, read and refused as the call would, with no weights loaded."""
        request = replace(make_request(self.settings, prompt, **arguments), output_type=output_type)
        job = self._job(request)
        request.settings.family.check_call(job.timeline, request.renoise)
        job.check()
        if request.settings.check_memory and self.device.type != "meta" and "denoiser" not in self.objects:
            check_fits(job, this_machine(self.device))
        if "denoiser" not in self.objects and self.parallel.rank == 0:
            warn_of_cpu(job)
        return request

    def _generation(self, request: Request, resume: str | os.PathLike[str] | None = None) -> Generation:
        if request.settings.seed == RANDOM_SEED:
            saved = None if resume is None else saved_seed(resume, self.parallel.rank)
            seed = self.parallel.least(secrets.randbits(32) if saved is None else saved)
            request = replace(request, settings=replace(request.settings, seed=seed))
        job, weights = self._job(request), self.weights(request)
        folder = None if resume is None else ResumeFolder(resume, request, self.objects, weights, self.parallel)
        with naming_remedies(job):
            inputs = self._inputs(request)  # first, so that the text encoder is freed before the DiT loads
            sampler = Sampler(job, self.parallel.share_denoiser(self.denoiser), inputs)
        compile_for(job, self.device, None if "denoiser" in self.objects else self.denoiser, self.vae)
        shown = request.settings.progress and self.parallel.rank == 0
        step_end = None if request.callback is None else StepEnd(self, request.callback)
        return Generation(request, job, sampler, self.vae, self.objects, weights, shown, folder, step_end)

    def _output(self, request: Request) -> Output:
        generation, settings = self._generation(request), request.settings
        latents = [torch.empty(1, *settings.geometry.latent_shape(0))]
        chunks = [np.empty((0, settings.height, settings.width, 3), np.uint8)]
        for latent in generation.latents():
            latents.append(latent.cpu()[None])
            if request.decodes:
                chunks.append(generation.decode(latent))
        return Output(
            frames=as_type(np.concatenate(chunks), request.output_type) if request.decodes else None,
            latents=mark_unshown(torch.cat(latents, dim=2), request),
            stats=generation.stats,
            record=generation.record,
            kept_tokens=generation.kept_tokens,
            cuts=tuple(itertools.accumulate(filter(None, map(len, chunks))))[:-1],
        )

    def stream(
        self, prompt: Prompt | None = None, *, resume: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> Generation:
        """Iterate over the result for each finished chunk's frames. Memory does not grow with the length.

        `resume` is a folder in which state is saved as it goes, and from which a stopped run carries on.
        """
        require(not is_many(prompt), "A stream is one video. Stream each prompt, or call the pipeline with the list.")
        require("output_type" not in arguments, "A stream yields uint8 arrays. Leave out output_type.")
        if resume is not None and (plan := earlier_plan(resume, self.parallel.rank, self.settings.reuse)):
            as_begun = replace(self.settings, reuse=self.settings.reuse | {"plan": plan})
            return Pipeline(as_begun, stages=self.stages, **self.objects).stream(prompt, resume=resume, **arguments)
        return self._generation(self.check(prompt, **arguments), resume)

    @overload
    def __call__(self, prompt: Prompt | None = None, *, output_type: str = "np", **arguments: Any) -> Output: ...

    @overload
    def __call__(self, prompt: list[str], *, output_type: str = "np", **arguments: Any) -> list[Output]: ...

    def __call__(self, prompt: Any = None, *, output_type: str = "np", **arguments: Any) -> Output | list[Output]:
        """A video, or for a list of prompts a list of videos. `output_type` is "np", "pil", "pt" or "latent".

        Arguments: image, video, height, width, size, num_frames, seconds, num_inference_steps, seed, generator,
        negative_prompt, guidance_scale, callback_on_step_end, prompt_embeds, latents (the starting noise), renoise
        and prefix_latents.
        """
        require_choice("output_type", output_type, OUTPUT_TYPES)
        if not is_many(prompt):
            return self._output(self.check(prompt, output_type=output_type, **arguments))
        requests = [self.check(one, output_type=output_type, **own) for one, own in for_each_prompt(prompt, arguments)]
        self.weights(requests[0])
        pipeline = self.with_encoded([text for request in requests for text in request.texts])
        return [pipeline._output(request) for request in requests]
