"""Where a video's self-attention went: by layer, head, step and age, and over the frame for one token."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from inference.attention.dense import join
from inference.attention.tiles import joined_positions
from inference.core.components import Site
from inference.core.geometry import Geometry
from inference.core.run import KV
from inference.core.schedule import Schedule
from inference.engine.pipeline import Pipeline
from inference.errors import require, require_choice, require_whole

AGES = 8
"""The number of ages that are told apart, from 0 for the run's own chunk. The last also stands for all older ones."""
SHOWN_FRAMES = 8


@dataclass(frozen=True, eq=False)
class AttentionMap:
    """The result of `record_attention`. A notebook draws it."""

    by_age: NDArray[np.float32] = field(repr=False)
    """[layers, heads, steps, ages]: the share of attention that went to the chunk so many before the run's own, as a
    mean over the video's last chunk. Steps are the chunk's own; one at which it did not run is NaN."""
    of_token: NDArray[np.float32] = field(repr=False)
    """[layers, heads, latent frames, token rows, token columns]: the chosen token's attention, as a mean over steps,
    for the frames of its chunk and of up to 7 before it."""
    token: tuple[int, int, int]
    """The chosen token's place in `of_token`."""
    backdrops: NDArray[np.uint8] = field(repr=False)
    """[latent frames, height, width, 3]: a picture for each frame of `of_token`; grey for a continued clip's."""

    def _draw_shares(self, figure: Any) -> None:
        layers, heads, steps = figure.subplots(1, 3)
        ran = np.flatnonzero(~np.isnan(self.by_age[0, 0, :, 0]))
        overall = np.nanmean(self.by_age, axis=2)
        for axes, name, places, shares in (
            (layers, "layer", np.arange(len(overall)), overall.mean(1)),
            (steps, "step", ran, np.nanmean(self.by_age[:, :, ran], axis=(0, 1))),
        ):
            for age, (share, top) in enumerate(zip(shares.T, shares.cumsum(1).T, strict=True)):
                label = {0: "own", AGES - 1: f"{age}+"}.get(age, str(age))
                axes.bar(places, share, 0.9, top - share, label=label)
            axes.set(xlabel=name, ylim=(0, 1), title=f"By {name} and age")
            axes.locator_params(axis="x", integer=True)
        steps.legend(title="chunks back", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.colorbar(heads.imshow(1 - overall[..., 0].T, aspect="auto", origin="lower", vmin=0))
        heads.set(xlabel="layer", ylabel="head", title="Share that goes to other chunks")
        heads.locator_params(integer=True)

    def _draw_token(self, figure: Any, layer: int | None, head: int | None) -> None:
        chosen = self.of_token if layer is None else self.of_token[[layer]]
        weights = (chosen if head is None else chosen[:, [head]]).mean((0, 1))
        frame, row, column = self.token
        first = max(0, min(frame, len(weights) - SHOWN_FRAMES))
        shown, (rows, columns) = range(first, min(len(weights), first + SHOWN_FRAMES)), weights.shape[1:]
        for axes, index in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
            axes.imshow(self.backdrops[index], extent=(0, columns, rows, 0))
            strength = np.sqrt(weights[index] / weights.max())
            axes.imshow(strength, extent=(0, columns, rows, 0), cmap="inferno", vmin=0, vmax=1, alpha=0.7)
            axes.set(xticks=[], yticks=[], xlabel=f"{index - frame:+d}: {weights[index].sum():.0%}")
            if index == frame:
                axes.plot(column + 0.5, row + 0.5, "c+", markersize=12)
        figure.suptitle("The marked token's attention, by latent frame from its own")

    def draw(self, layer: int | None = None, head: int | None = None) -> Figure:
        """`layer` and `head` narrow the token's map, which is otherwise a mean over all."""
        for name, index, count in zip(("layer", "head"), (layer, head), self.of_token.shape, strict=False):
            require_whole(name, index or 0, 0, count - 1)
        figure = Figure(figsize=(11, 5.2), layout="constrained")
        above, below = np.ravel(np.array(figure.subfigures(2, 1, height_ratios=(3, 2))))
        self._draw_shares(above)
        self._draw_token(below, layer, head)
        return figure

    def _repr_png_(self) -> bytes:
        self.draw().savefig(picture := io.BytesIO(), format="png", dpi=80)
        return picture.getvalue()


class _Recorder:
    """Works out the weights of a few queries again, one KV head at a time, so it never holds the whole matrix."""

    def __init__(self, geometry: Geometry, schedule: Schedule, position: int, kind: str, queries: int) -> None:
        self.schedule, self.position, self.kind, self.queries = schedule, position, kind, queries
        self.size = size = geometry.chunk_tokens
        self.span = range(max(0, position // size + 1 - AGES) * size, (position // size + 1) * size)
        steps = schedule.steps_of(schedule.chunks - 1)
        self.by_age = torch.full((geometry.layers, geometry.heads, steps, AGES), torch.nan)
        self.of_token = torch.zeros(geometry.layers, geometry.heads, len(self.span))
        self.token_runs = torch.zeros(geometry.layers, 1, 1)

    def _weights(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        """[heads, keys], as a mean over the queries."""
        kv_heads, means = len(blocks[0].keys), []
        for head, group in enumerate(queries.float().unflatten(0, (kv_heads, -1))):
            own = [KV(k[head, None], v[head, None], None if b is None else b[head, None]) for k, v, b in blocks]
            keys, _, bias = join(own, 1)
            logits = group @ keys[0].float().T * keys.shape[2] ** -0.5
            means.append((logits if bias is None else logits + bias).softmax(2).mean(1))
        return torch.cat(means).cpu()

    def __call__(self, queries: Tensor, blocks: Sequence[KV], site: Site) -> None:
        is_last, has_token = site.chunk == self.schedule.chunks - 1, site.chunk == self.position // self.size
        if site.kind != self.kind or not (is_last or has_token):
            return
        keys = joined_positions(site.key_positions, torch.device("cpu"))
        keys = keys.repeat_interleave(len(queries) // len(keys), dim=0)
        if is_last:
            sample = torch.randperm(queries.shape[1], generator=torch.Generator().manual_seed(0))[: self.queries]
            ages = (site.chunk - keys // self.size).clamp_max(AGES - 1)
            shares = self.by_age[site.layer, :, site.step - self.schedule.entry(site.chunk)].zero_()
            shares.scatter_add_(1, ages, self._weights(queries[:, sample], blocks))
        rows = (joined_positions([site.query_positions], keys.device)[0] == self.position).nonzero()[:, 0]
        if len(rows):
            weights = self._weights(queries[:, rows], blocks) * (keys >= self.span.start)
            self.of_token[site.layer].scatter_add_(1, (keys - self.span.start).clamp_min(0), weights)
            self.token_runs[site.layer] += 1


def _token_at(point: Sequence[int] | None, settings: Any, first_frame: int) -> int:
    """The position in the whole video of a pixel of the returned frames, which start at pixel frame `first_frame`."""
    geometry, limits = settings.geometry, (settings.num_frames, settings.height, settings.width)
    point = (limits[0] - 1, limits[1] // 2, limits[2] // 2) if point is None else point
    require(isinstance(point, Sequence) and len(point) == 3, f"point={point} must be (frame, y, x), in pixels.")
    for name, value, limit in zip(("frame", "y", "x"), point, limits, strict=True):
        require_whole(f"The point's {name}", value, 0, limit - 1)
    frame, side = geometry.latent_frames(first_frame + point[0] + 1) - 1, geometry.space_factor * geometry.patch_size
    return int(frame * geometry.frame_tokens + point[1] // side * geometry.grid[2] + point[2] // side)


def record_attention(
    pipe: Pipeline,
    prompt: Any = None,
    *,
    point: Sequence[int] | None = None,
    kind: str = "text",
    queries: int = 64,
    **arguments: Any,
) -> AttentionMap:
    """Make the video that `pipe(prompt, **arguments)` does, and note where its attention goes.

    `point` is the (frame, y, x) of the token to follow, by default the last frame's centre. `kind` is the guidance
    pass, and the shares by age are those of a fixed sample of so many `queries`. With `attention=sparse`, the
    weights are those that dense attention would give.
    """
    require_choice("kind", kind, ("text", "null", "alone"))
    require_whole("queries", queries, 1, 10**6)
    require(pipe.parallel.ranks == 1, "record_attention needs all heads in one process. Use parallel=none.")
    session = pipe.stream(prompt, **arguments)
    job = session.job
    settings, geometry, first_frame = job.settings, job.settings.geometry, job.skipped_frames
    require(
        not job.cuts or settings.model.transition_words,
        "No attention crosses a cut. Give record_attention the prompts of one shot.",
    )
    require(
        geometry.overlap_frames is None,
        "record_attention cannot follow chunks that overlap, as in the synchronous mode. Use SkyReels-V2's blocks.",
    )
    position = _token_at(point, settings, first_frame)
    recorder = _Recorder(geometry, session.sampler.schedule, position, kind, queries)
    require(
        pipe.weights.denoiser().attends_through_cache,
        "record_attention cannot see into an ONNX graph. Use denoiser=torch.",
    )
    session.sampler.cache.watcher = recorder
    frames = range(recorder.span.start // geometry.frame_tokens, recorder.span.stop // geometry.frame_tokens)
    wanted = [min(geometry.pixel_frames(frame) - first_frame, settings.num_frames - 1) for frame in frames]
    backdrops = np.full((len(frames), settings.height, settings.width, 3), 128, np.uint8)
    for index, picture in enumerate(picture for chunk in session for picture in chunk):
        backdrops[np.equal(wanted, index)] = picture
    require(recorder.token_runs.any(), f"The point's chunk made no {kind} pass. Choose another kind.")

    ages = min(AGES, session.sampler.schedule.chunks)
    of_token = (recorder.of_token / recorder.token_runs.clamp_min(1)).unflatten(2, (-1, *geometry.grid[1:]))
    frame, row, column = map(int, np.unravel_index(position - recorder.span.start, of_token.shape[2:]))
    return AttentionMap(recorder.by_age[..., :ages].numpy(), of_token.numpy(), (frame, row, column), backdrops)
