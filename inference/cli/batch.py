"""`generate --batch`: a video for each prompt and seed, in one folder."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from inference.cli.writing import claim, is_first_rank, say, state_folder, write
from inference.config.compose import compose, key_of
from inference.config.released import upgraded
from inference.engine.identity import differences
from inference.engine.record_file import read_record
from inference.errors import InputError, require, require_whole
from inference.media.prompts import Shot, is_vbench_list, read_shots, vbench_name
from inference.media.video import iter_video
from inference.media.writer import check_writable, record_path

if TYPE_CHECKING:
    from inference.engine.pipeline import Pipeline
    from inference.engine.request import Request

MAX_SEEDS = 10_000


@dataclass(frozen=True)
class Video:
    shot: Shot
    seed: int
    path: Path


def _seeds(override: str) -> list[int]:
    try:
        [parsed] = OverridesParser.create().parse_overrides([override])
        values = parsed.sweep_iterator() if parsed.is_discrete_sweep() else [parsed.value()]
    except HydraException:
        raise InputError(f"Cannot read {override!r}. Write seed=0,1,2 or 'seed=range(8)'.") from None
    seeds: list[int] = []
    for seed in values:
        require_whole("seed", seed, -1, 2**63 - 1)
        require(len(seeds) < MAX_SEEDS, f"{override} is over {MAX_SEEDS:,} seeds. Give fewer.")
        seeds.append(seed)  # type: ignore[arg-type]
    return list(dict.fromkeys(seeds))


def _name(shot: Shot, seed: int, folder: Path) -> str:
    """Not from the line's number, so that lines can be added or moved between two runs."""
    inputs = [
        file.relative_to(folder) if file.is_relative_to(folder) else file for file in (shot.image, shot.video) if file
    ]
    later = [(cue.seconds, cue.text) for cue in shot.changes]
    digest = hashlib.sha256(ascii([shot.prompt, *map(str, inputs), *later, *shot.turns]).encode()).hexdigest()[:8]
    words = "-".join(re.findall(r"[a-z0-9]+", shot.prompt.lower()))[:40].strip("-")
    return f"{words or 'video'}-{digest}-seed{'-random' if seed < 0 else seed}.mp4"


def _videos(file: Path, seeds: Sequence[int], seconds: float, folder: Path) -> list[Video]:
    videos: dict[str, Video] = {}
    is_vbench = is_vbench_list(file)
    for shot in read_shots(file):
        for index, seed in enumerate(seeds):
            name = vbench_name(shot.prompt, index) if is_vbench else _name(shot, seed, file.absolute().parent)
            video = Video(shot.lasting(seconds), seed, folder / name)
            require(videos.setdefault(name, video) == video, f"Two entries would be written to {name!r}. Reword one.")
    return list(videos.values())


def _is_finished(video: Video, pipe: "Pipeline", request: "Request") -> bool:
    """Refuses to take, or to replace, a sound video that was made another way."""
    try:
        record = read_record(record_path(video.path))
        with closing(iter_video(video.path)):
            pass
    except InputError:
        return False
    seed = record["config"].get("seed") if video.seed < 0 else video.seed
    then = upgraded(record["config"]) | {"weights": record["weights"], "inputs": record["input"].get("fingerprint")}
    now = asdict(replace(request.settings, seed=seed))
    now |= {"weights": pipe.weights(request), "inputs": request.sources.get("input", {}).get("fingerprint")}
    changed = list(differences(then, now))
    require(
        not changed,
        f"{video.path} is from another run: {'; '.join(changed[:3])}. Choose another folder, or delete that video.",
    )
    return True


def _missing(videos: Sequence[Video], pipe: "Pipeline") -> tuple[list[Video], list[str]]:
    """Checks every entry, one at a time, since a clip's frames are large. Also gives the texts to encode."""
    by_shot: dict[Shot, list[Video]] = {}
    for video in videos:
        by_shot.setdefault(video.shot, []).append(video)
    missing, texts = [], []
    for number, (shot, its_videos) in enumerate(by_shot.items(), start=1):
        try:
            request = pipe.check(**shot.arguments)
        except InputError as error:
            raise InputError(f"Entry {number}, {shot.prompt[:40]!r}: {error}") from None
        unfinished = [video for video in its_videos if not pipe.parallel.agree(_is_finished(video, pipe, request))]
        missing += unfinished
        texts += request.texts if unfinished else []
    return missing, texts


def _make(video: Video, pipe: "Pipeline") -> None:
    with claim(video.path):
        write(pipe.stream(resume=state_folder(video.path), seed=video.seed, **video.shot.arguments), video.path)
        for left in video.path.parent.iterdir() if is_first_rank() else ():
            if re.fullmatch(re.escape(video.path.stem) + r"\.partial(-\d+)?\.mp4", left.name):
                left.unlink()


def run_batch(file: Path, folder: Path, overrides: Sequence[str]) -> None:
    seeding = [override for override in overrides if key_of(override) == "seed"]
    overrides = [override for override in overrides if override not in seeding]
    settings = compose(overrides)
    seeds = _seeds(seeding[-1]) if seeding else [settings.seed]
    videos = _videos(file, seeds, settings.num_frames / settings.fps, folder)
    require(folder.is_dir() or not folder.exists(), f"'{folder}' is a file. With --batch, -o names a folder.")
    require(folder.suffix not in (".mp4", ".gif"), f"With --batch, -o names a folder, not '{folder}'.")
    from inference.engine.pipeline import Pipeline

    pipe = Pipeline(settings, overrides=overrides)
    missing, texts = _missing(videos, pipe)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder '{folder}': {error.strerror}. Choose another.") from None
    for video in missing:
        check_writable(video.path)
    say(f"{len(videos)} videos in {folder}: {len(videos) - len(missing)} finished, {len(missing)} to make.")
    if not missing:
        return
    pipe.weights(pipe.check(**missing[0].shot.arguments))
    pipe = pipe.with_encoded(texts)
    _ = pipe.denoiser  # weights that do not load would fail every video
    failed = 0
    for video in missing:
        try:
            _make(video, pipe)
        except Exception as error:
            if pipe.parallel.ranks > 1:  # the others would wait for this one
                raise
            failed += 1
            say(f"failed: {video.path}: {error if isinstance(error, InputError) else repr(error)}")
    require(not failed, f"{failed} of {len(missing)} videos failed. Repeat the command to try only those again.")
