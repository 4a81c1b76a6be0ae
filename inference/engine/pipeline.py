"""The pipeline settles each call into a job, and starts a session for it."""

import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from inference.attention.choosing import check_attention
from inference.config.compose import compose, instantiate
from inference.config.overrides import followed_by
from inference.config.shorthand import asks_for_length, within_source
from inference.core.components import unadapted
from inference.core.settings import Settings
from inference.engine.arguments import check_tensors, count_chunks, for_each_prompt, is_many, read_arguments
from inference.engine.callback import StepEnd
from inference.engine.cues import lasting_past, place_cues
from inference.engine.output import OUTPUT_TYPES, Output, as_type
from inference.engine.resume import ResumeFolder, saved_identity
from inference.engine.session import Session
from inference.engine.shots import Shots
from inference.engine.stage_cache import StageCache
from inference.engine.stages import Stages
from inference.engine.weights import Weights
from inference.errors import require, require_choice, require_whole
from inference.job import PROMPT_ROWS, Job, Prompt, check_reuse, describe_device
from inference.kv.compressor import KVCompressor
from inference.migrations.settings import as_begun
from inference.planning.check import explain_out_of_memory, warn_of_cpu
from inference.reuse.policy import ReusePolicy

Folder = str | os.PathLike[str]
Rows = Mapping[str, Tensor]
"""The rows of prompts that have been encoded already, by their cleaned text."""
COMPONENTS = ("reuse", "kv", "attention", "text_encoder", "vae", "denoiser")


class Pipeline:
    """A pipeline keeps no state of a video, so threads can share it. Weights load at first use."""

    def __init__(
        self, settings: Settings, *, overrides: Sequence[str] = (), cache: StageCache | None = None, **objects: Any
    ) -> None:
        """`objects` are any of the `COMPONENTS`, in place of their configs. Pipelines may share a `cache`."""
        if unknown := sorted(objects.keys() - set(COMPONENTS)):
            raise TypeError(f"There is no component {unknown[0]!r}. Give {', '.join(COMPONENTS)}, or 'key=value'.")
        self.settings, self.overrides, self.cache = settings, tuple(overrides), cache or StageCache()
        self.objects = {name: given for name, given in objects.items() if given is not None}
        self.reuse: ReusePolicy = self._method("reuse", settings)
        self.kv: KVCompressor = self._method("kv", settings)
        require(isinstance(self.reuse, ReusePolicy), f"reuse={self.reuse!r} must be a ReusePolicy.")
        require(isinstance(self.kv, KVCompressor), f"kv={self.kv!r} must be a KVCompressor.")
        check_reuse(settings, self.reuse)
        self.weights = Weights(settings, self.objects, self.cache)
        self.parallel, self.device = self.weights.parallel, self.weights.device
        check_attention(self._method("attention", settings), self.kv, settings.model.dtype, self.device)
        _ = self.text_encoder, self.vae  # which refuse wrong local files, and load nothing
        settings.family.check_files()

    def _method(self, group: str, settings: Settings) -> Any:
        """Return the object that was given for a group, or else a new one from its config."""
        return self.objects[group] if group in self.objects else instantiate(getattr(settings, group))

    @property
    def text_encoder(self) -> Any:
        return unadapted(self.weights.text_encoder)

    @property
    def denoiser(self) -> Any:
        """The denoiser, which is loaded if need be."""
        return unadapted(self.weights.denoiser())

    @property
    def vae(self) -> Any:
        """The VAE, with `encode(frames)` and `decode(latents)`."""
        return unadapted(self.weights.vae)

    def unload(self) -> None:
        """Give back the memory of the weights, for this pipeline and its variants. The next call loads them again.

        A session keeps those that it uses until it is closed, and so does a caller who holds a stage.
        """
        self.weights.unload()

    def variant(self, *overrides: str, **objects: Any) -> "Pipeline":
        """Return a pipeline with further overrides or objects, which shares every stage that they leave unchanged.

        A new choice for a group, such as `reuse=teacache`, also drops earlier overrides inside that group.
        """
        chosen = {override.partition("=")[0] for override in overrides}
        objects = {name: given for name, given in self.objects.items() if name not in chosen} | objects
        merged = followed_by(self.overrides, overrides)
        return Pipeline(compose(merged), overrides=merged, cache=self.cache, **objects)

    def encode_prompts(self, prompts: Sequence[str]) -> list[Tensor]:
        """Encode prompts with one load of the text encoder. They are remembered, so later calls need not load it."""
        return self.weights.encode([self.settings.family.clean_prompt(prompt) for prompt in prompts])

    def _draw_seed(self, saved: Mapping[str, Any] | None) -> int:
        """Return the seed that `seed=-1` stands for: the saved run's, or a random one that all ranks share."""
        return self.parallel.least(secrets.randbits(32) if saved is None else saved["seed"])

    def _settle(
        self,
        prompt: Prompt | None,
        arguments: dict[str, Any],
        output_type: str = "stream",
        steerable: bool = False,
        resume: Folder | None = None,
    ) -> Job:
        """Turn a call's arguments into its job, or refuse them. No weights load."""
        has_length = any(arguments.get(name) is not None for name in ("num_frames", "seconds"))
        endless, stop_after = arguments.pop("endless", None), arguments.pop("stop_after", None)
        saved = None if resume is None else saved_identity(resume, self.parallel.rank)
        begun = self.settings if saved is None else as_begun(self.settings, saved)
        settings, given, cues = read_arguments(begun, partial(self._draw_seed, saved), prompt, **arguments)
        is_asked = has_length or asks_for_length(settings, self.overrides)
        footage = given.footage
        is_open_ended = steerable and not has_length
        if footage is not None:
            is_open_ended = footage.length is None and (is_open_ended or not is_asked)
            require(resume is None or footage.length, "An iterator cannot be read again, so it cannot be resumed.")
            settings = within_source(settings, footage.length, is_asked)
        endless = is_open_ended if endless is None else endless
        if footage is None and not endless and not is_asked:
            settings = lasting_past(cues, settings, given)
        check_tensors(settings, given)
        if stop_after is not None:
            require_whole("stop_after", stop_after, 1, settings.num_frames)
        chunks = count_chunks(settings, given, output_type, endless)
        directions = place_cues(cues, settings, given, endless)
        encoded = given.pixels, given.last_pixels, footage
        has_text = given.negative is not None or any(one.cleaned is not None for one in directions)
        job = Job(
            settings,
            self._method("reuse", settings),
            self._method("kv", settings),
            chunks,
            given.prefix_frames(settings.geometry),
            directions,
            steerable=steerable,
            num_frames=stop_after or (None if endless and is_open_ended else settings.num_frames),
            given=given,
            overrides=self.overrides,
            output_type=output_type,
            prompt_rows=max((len(one.rows) for one in directions if one.rows is not None), default=PROMPT_ROWS),
            encodes_text=has_text and "text_encoder" not in self.objects,
            uses_vae=(output_type != "latent" or any(one is not None for one in encoded)) and "vae" not in self.objects,
            ranks=self.parallel.ranks,
            denoiser_loaded=self.weights.has_denoiser,
            **describe_device(self.device),
        )
        self.weights.check_prompts(job.texts, settings)
        self.cache.unshown.refuse_a_jump(given.prefix_latents)
        job.check()
        settings.family.check_call(job.timeline, given.renoise)
        job = self.weights.fit(job)
        self.weights.check_memory(job)
        if "denoiser" not in self.objects and self.parallel.rank == 0:
            warn_of_cpu(job)
        return job

    def check(
        self, prompt: Prompt | None = None, *, output_type: str = "stream", steerable: bool = False, **arguments: Any
    ) -> Job:
        """Return the job of a call or a `steerable` session, or refuse its arguments as that would. No weights load."""
        return self._settle(prompt, arguments, output_type, steerable)

    def _start(self, job: Job, resume: Folder | None = None, rows: Rows | None = None) -> Session:
        """Encode the job's inputs, load the DiT if need be, and return the session that makes its video."""
        stages = Stages(self.weights, job)
        folder = None if resume is None else ResumeFolder(resume, job, self.objects, stages.fingerprints, self.parallel)
        step_end = None if job.given.callback is None else StepEnd(self, job.given.callback)
        with explain_out_of_memory(job), self.weights.text_encoder.kept_loaded() if job.steerable else nullcontext():
            inputs = stages.inputs(rows)  # first, so that the text encoder can be freed before the DiT loads
            saved = None if folder is None else folder.saved_state()
            return Session(Shots.begin(stages, inputs, saved), step_end, folder)

    def _open(
        self, prompt: Prompt | None, arguments: dict[str, Any], resume: Folder | None, steerable: bool
    ) -> Session:
        require(not is_many(prompt), "A stream is one video. Stream each prompt, or call the pipeline with the list.")
        require("output_type" not in arguments, "A stream yields uint8 arrays. Leave out output_type.")
        return self._start(self._settle(prompt, arguments, steerable=steerable, resume=resume), resume)

    def session(self, prompt: Prompt | None = None, *, resume: Folder | None = None, **arguments: Any) -> Session:
        """Start a video that can be steered while it is made. Without `num_frames` or `seconds` it has no end."""
        return self._open(prompt, arguments, resume, steerable=True)

    def stream(self, prompt: Prompt | None = None, *, resume: Folder | None = None, **arguments: Any) -> Session:
        """Start a video whose prompts are all known. Iterate over the result for each finished chunk's frames.

        `resume` is a folder in which state is saved as it goes, and from which a stopped run carries on.
        """
        return self._open(prompt, arguments, resume, steerable=False)

    def _output(self, job: Job, rows: Rows | None = None) -> Output:
        """Run a job to its end, and return the whole video."""
        settings, decodes = job.settings, job.output_type != "latent"
        latents = [torch.empty(1, *settings.geometry.latent_shape(0))]
        chunks = [np.empty((0, settings.height, settings.width, 3), np.uint8)]
        with self._start(job, rows=rows) as session:
            for latent in session.latents():
                latents.append(latent.cpu()[None])
                if decodes:
                    chunks.append(session.decode(latent))
            chunk_ends = tuple(itertools.accumulate(len(chunk) for chunk in chunks if len(chunk)))
            output = Output(
                frames=as_type(np.concatenate(chunks), job.output_type) if decodes else None,
                latents=torch.cat(latents, dim=2),
                stats=session.stats,
                record=session.record,
                kept_tokens=session.kept_tokens,
                chunk_starts=chunk_ends[:-1],
            )
        self.cache.unshown.note(output.latents, job, sum(map(len, chunks)) if decodes else None)
        return output

    @overload
    def __call__(self, prompt: Prompt | None = None, *, output_type: str = "np", **arguments: Any) -> Output: ...
    @overload
    def __call__(self, prompt: list[str], *, output_type: str = "np", **arguments: Any) -> list[Output]: ...
    def __call__(self, prompt: Any = None, *, output_type: str = "np", **arguments: Any) -> Output | list[Output]:
        """Return a video, or a list of videos for a list of prompts. `output_type` is "np", "pil", "pt" or "latent".

        Arguments: image, last_image, video, height, width, size, num_frames, seconds, fps, num_inference_steps, seed,
        generator, strength, negative_prompt, negative_prompt_embeds, guidance_scale, callback_on_step_end,
        prompt_embeds, latents (the starting noise), renoise, prefix_latents, endless (for the start of a session
        without an end), and stop_after (for only the first so many frames of the video).
        """
        require_choice("output_type", output_type, OUTPUT_TYPES)
        if not is_many(prompt):
            return self._output(self._settle(prompt, arguments, output_type))
        jobs = [self._settle(one, own, output_type) for one, own in for_each_prompt(prompt, arguments)]
        rows = self.weights.prepare(jobs[0], [text for job in jobs for text in job.texts])
        return [self._output(job, rows) for job in jobs]
