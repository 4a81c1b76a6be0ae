"""The owner of a pipeline's three stages: it finds their files, loads them at first use, and can unload them."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from inference.config.compose import instantiate
from inference.config.placement import OFFLOAD, TEXT_ON_CARD, placed
from inference.core.components import TextEncoder, VideoCodec, adapt
from inference.core.denoiser import Denoiser
from inference.core.settings import Settings
from inference.engine.files import Files, method_fingerprints
from inference.engine.loading import configure, load_dit, reads_checkpoint
from inference.engine.prompt_cache import MOST_BYTES, PromptCache
from inference.engine.stage_cache import StageCache
from inference.errors import warn_if
from inference.job import Job, job_for, on_device
from inference.parallel.single import OneProcess
from inference.planning.check import check_fits, this_machine
from inference.planning.fitting import fit


class Weights:
    """The stages of one pipeline, each with every member of its interface. `objects` stand in for their configs."""

    def __init__(self, settings: Settings, objects: Mapping[str, Any], cache: StageCache) -> None:
        self.settings, self.objects, self.cache = settings, objects, cache
        self.parallel: OneProcess = instantiate(settings.parallel)
        self.device = self.parallel.start(settings)
        self._denoiser: Denoiser | None = None
        self._fitted = cache.fitted
        """The overrides for keys at `auto` under which the stages are loaded."""
        cache.users.add(self)

    def _coder(self, stage: str) -> Any:
        return self.cache.coder(stage, placed(self.settings, self._fitted))

    @cached_property
    def text_encoder(self) -> TextEncoder:
        given = self.objects.get("text_encoder")
        return self._coder("text_encoder") if given is None else adapt(given, TextEncoder)

    @cached_property
    def vae(self) -> VideoCodec:
        given = self.objects.get("vae")
        own = self._coder("vae") if given is None else adapt(given, VideoCodec)
        return self.parallel.share_vae(own)

    @cached_property
    def _prompts(self) -> PromptCache:
        if "text_encoder" in self.objects:  # its owner may change it between calls
            return PromptCache(most_bytes=0)
        return self.cache.get("prompts", self.settings.model.text_encoder, lambda: PromptCache(MOST_BYTES))

    def check_prompts(self, cleaned: Sequence[str], settings: Settings) -> None:
        """Refuse a prompt of which the text encoder would drop a part, unless `truncate_prompt` allows that."""
        for text in () if settings.truncate_prompt else cleaned:
            self.text_encoder.check_prompt(text, settings)

    def encode(self, cleaned: Sequence[str], settings: Settings | None = None) -> list[Tensor]:
        """Return the rows of cleaned prompts, with at most one load of the text encoder. `settings` are the call's."""
        settings = settings or self.settings
        self.check_prompts(cleaned, settings)  # again, since the tokenizer may only now have been downloaded
        encoder = self.parallel.share_text_encoder(self.text_encoder)
        return self._prompts.encode(encoder, cleaned, settings.geometry.text_rows)

    def prepare(self, job: Job, cleaned: Sequence[str]) -> dict[str, Tensor]:
        """Fetch the files of jobs like this one, and return the rows of all their prompts, before the DiT loads."""
        self.place(job)
        self.fingerprints(job)
        return dict(zip(cleaned, self.encode(cleaned, job.settings), strict=True))

    @property
    def has_denoiser(self) -> bool:
        return self._denoiser is not None or "denoiser" in self.objects

    def denoiser(self, files: Files | None = None) -> Denoiser:
        """Return the denoiser. The first call loads it, through headers that `files` may have read already.

        Without them no job has placed it, so it goes where a call with the pipeline's own settings would have it.
        """
        if files is None and not self.has_denoiser:
            self.place(self.fit(on_device(job_for(self.settings), self.device)))
        if self._denoiser is None:
            given = self.objects.get("denoiser")
            self._denoiser = adapt(self._load(files or Files(self.settings)) if given is None else given, Denoiser)
        return self._denoiser

    def _load(self, files: Files) -> Denoiser:
        """Build the denoiser. Settings that differ only in `attention` or `compile` share the DiT's weights."""
        settings, device, cache = placed(self.settings, {OFFLOAD} & set(self._fitted)), self.device, self.cache
        calibrated_for = None if settings.quant["scheme"] == "none" else asdict(settings.model)
        key = settings.weights_identity, settings.denoiser, settings.quant, calibrated_for, settings.offload, device

        def build() -> Denoiser:
            if not reads_checkpoint(settings):
                cache.drop("dit")
                return instantiate(settings.denoiser, settings=settings, device=device)
            dit = cache.get("dit", key, lambda: load_dit(files.take_checkpoint(), settings, device))
            return configure(dit, settings)

        return cache.get("denoiser", (key, settings.attention, settings.compile), build)

    def files(self, job: Job) -> Files:
        """Return the files that the job still has to read."""
        is_read = {
            "text_encoder": job.encodes_text and self.parallel.rank == 0,
            "vae": job.uses_vae,
            "denoiser": not job.denoiser_loaded,
        }
        return Files(placed(job.settings, self._fitted), [stage for stage in is_read if is_read[stage]])

    def fingerprints(self, job: Job, files: Files | None = None) -> dict[str, str]:
        """Fetch and check the job's files, and return the fingerprints of all that affect its video."""
        files = files or self.files(job)
        files.ensure(self.cache)
        fingerprints = method_fingerprints(job)
        for stage in sorted({"denoiser", *files.stages} - self.objects.keys()):
            fingerprints |= files.fingerprints(stage, self.cache)
        return fingerprints

    @property
    def _is_planned(self) -> bool:
        """Whether `plan` knows the memory that a job takes here."""
        return self.device.type != "meta" and "denoiser" not in self.objects

    def _running_job(self) -> Job | None:
        """Return the job of a session or a server that is using the same DiT now."""
        jobs = list(self.cache.holders.values())
        return next((job for job in jobs if job.settings.weights_identity == self.settings.weights_identity), None)

    def fit(self, job: Job) -> Job:
        """Return the job with its keys at `auto` chosen for this machine. Nothing is loaded or moved."""
        return fit(job, this_machine(self.device), self._running_job()) if self._is_planned else job

    def check_memory(self, job: Job) -> None:
        if job.settings.check_memory and self._is_planned:
            check_fits(job, this_machine(self.device), is_held=job.on_gpu and self._running_job() is not None)

    def place(self, job: Job) -> None:
        """Let go of the stages that are not where the job needs them, in every pipeline that shares the DiT."""
        if not self._is_planned:
            return
        savers = " ".join(override for override in job.fitted if override != TEXT_ON_CARD)
        is_news = savers and job.fitted != self.cache.fitted and self.parallel.rank == 0
        warn_if(is_news, f"Using {savers} to fit in memory. The video is the same.")
        self.cache.fitted = job.fitted
        for weights in list(self.cache.users):
            if weights._fitted != job.fitted and weights.settings.weights_identity == self.settings.weights_identity:
                weights._move(job.fitted)

    def _move(self, fitted: tuple[str, ...]) -> None:
        """Free each stage that these overrides put elsewhere. It loads again when it is next used."""
        old, new = placed(self.settings, self._fitted), placed(self.settings, fitted)
        self._fitted = fitted
        moved = [stage for stage in ("text_encoder", "vae") if old.coder(stage) != new.coder(stage)]
        if old.offload != new.offload:
            self._denoiser = None
            moved += ["denoiser", "dit"]
        for stage in moved:
            vars(self).pop(stage, None)
            self.cache.drop(stage)
        if moved:
            gc.collect()  # an offloaded DiT and its hooks refer to each other

    def unload(self) -> None:
        """Let go of every stage, for all the pipelines that share them, and give the memory back."""
        for weights in list(self.cache.users):
            weights._denoiser = None
            for name in ("text_encoder", "vae", "_prompts"):
                vars(weights).pop(name, None)  # which is how a cached property forgets
        self.cache.clear()
        gc.collect()  # an offloaded DiT and its hooks refer to each other
        torch.cuda.empty_cache()
