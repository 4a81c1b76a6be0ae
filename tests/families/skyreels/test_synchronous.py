"""The synchronous mode, against diffusers' pipelines and through the engine's other features."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import inference
from inference import Cue, InputError, MagiflowWarning
from inference.cli.main import main
from inference.config.compose import compose
from inference.config.replay import replay
from inference.evaluation.attention_map import record_attention
from inference.families.wan.vae import WanVAE
from inference.planning.work import count_work

SYNCHRONOUS = ("model.sampler.ar_step=0", "model.sampler.block_frames=1")
PICTURES = np.random.default_rng(0).integers(0, 256, (11, 32, 48, 3), np.uint8)
FIRST, LAST = {"image": Image.fromarray(PICTURES[0])}, {"last_image": Image.fromarray(PICTURES[1])}


@pytest.fixture(scope="module")
def pipe(sky):
    return sky.pipeline(*SYNCHRONOUS)


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, "num_frames=21"),
        ({}, "num_frames=9 guidance_scale=1 fps=16"),
        ({}, "num_frames=37"),
        ({}, "num_frames=45 model.sampler.addnoise_condition=20"),
        ({}, "num_frames=33 model.sampler.overlap_history=13 num_inference_steps=2"),
        (FIRST, "num_frames=21"),
        (FIRST, "num_frames=37 model.sampler.addnoise_condition=20"),
        (FIRST | LAST, "num_frames=21"),
        (FIRST | LAST, "num_frames=13 model.sampler.addnoise_condition=20"),
        ({"video": PICTURES}, "num_frames=24"),
    ],
)
def test_the_latents_are_diffusers(sky, pipe, relative_error, given, changes):
    from scripts.checks.skyreels_peer import run_peer

    pipe, arguments = pipe.variant(*changes.split()), sky.embeds | given
    vae = WanVAE(str(sky.root / "vae")).load_modules(("",), torch.float32, "cpu")
    theirs = {"clip": list(map(Image.fromarray, given["video"]))} if "video" in given else given
    job = pipe.check(**arguments)
    peer = run_peer(sky.transformer, job.settings, *sky.embeds.values(), vae=vae, **theirs)
    if peer.overlap_draws:
        draws = torch.stack([F.pad(draw, (0, 0, 0, 0, 0, 2 - draw.shape[2])) for draw in peer.overlap_draws])
        arguments["renoise"] = torch.cat(
            [draws.new_zeros(job.schedule.total_steps - len(draws), *draws.shape[1:]), draws]
        )
    out = pipe(**arguments, latents=peer.noise, output_type="latent")
    expected = peer.latents[:, :, :-1] if "last_image" in given else peer.latents
    assert relative_error(out.latents, expected) < 1e-5
    assert (out.latents - expected).abs().max() < 1e-4
    assert out.stats["flops"] == count_work(job).flops


def test_an_image_chooses_it_and_either_key_does_too(sky, pipe):
    lengths = "model.sampler.base_num_frames=97", "model.sampler.overlap_history=17"
    defaults = sky.pipeline("model.sampler.ar_step=5", "model.sampler.block_frames=5", *lengths)
    alike = pipe.variant(*lengths)
    arguments = sky.embeds | {"num_frames": 13, "output_type": "latent"}
    assert torch.equal(defaults(**arguments, **FIRST).latents, alike(**arguments, **FIRST).latents)
    others = [one for one in sky.overrides if not one.startswith("model.sampler.")]
    for key in SYNCHRONOUS:
        assert torch.equal(inference.load(*others, key)(**arguments).latents, alike(**arguments).latents)
    with pytest.warns(MagiflowWarning, match="=2 has no effect in the synchronous mode"):
        sky.pipeline().check(**arguments, **FIRST)


@pytest.mark.parametrize(("block", "lag"), [(1, 5), (1, 2), (5, 0)])
def test_a_typed_pair_that_only_diffusers_runs_is_refused(block, lag):
    with pytest.raises(InputError, match=rf"block_frames={block} with .*ar_step={lag} .*block_frames=1 and ar_step=0"):
        compose(["model=skyreels_1.3b", f"model.sampler.block_frames={block}", f"model.sampler.ar_step={lag}"])


@pytest.mark.slow
def test_a_record_of_such_a_pair_replays_in_the_synchronous_mode():
    overrides = ["model=skyreels_1.3b", "model.sampler.block_frames=1", "model.sampler.ar_step=5"]
    made = compose(overrides[:2])
    assert replay(asdict(made), [], overrides)[0].model == made.model
    assert (made.model.sampler.ar_step, made.model.sampler.is_synchronous) == (5, True)
    with pytest.raises(InputError, match="ar_step=3 is not supported"):
        replay(asdict(made), ["model.sampler.ar_step=3"], overrides)


@pytest.mark.slow
def test_a_preset_runs_at_the_steps_at_which_it_runs_a_first_block(sky, pipe):
    blocks = sky.pipeline("model.sampler.ar_step=5")
    arguments = sky.embeds | {"num_frames": 5, "num_inference_steps": 30, "output_type": "latent"}
    ours, usual = (one.variant("preset=fast")(**arguments).stats["computed_steps"] for one in (pipe, blocks))
    assert ours == usual
    assert 6 <= len(ours[0]) < 10


def test_a_last_image_acts_on_the_last_segment_alone(sky, pipe):
    plain, ending = (pipe(**sky.embeds, **FIRST, **last, num_frames=31) for last in ({}, LAST))
    assert len(plain.frames) == len(ending.frames) == 31
    assert torch.equal(plain.latents[:, :, :6], ending.latents[:, :, :6])
    assert (plain.latents[:, :, 6:] - ending.latents[:, :, 6:]).abs().amax((0, 1, 3, 4)).min() > 1e-3


@pytest.mark.slow
def test_a_session_equals_its_call_and_resumes(pipe, tmp_path):
    with pipe.session("a red circle", **FIRST) as live:
        chunks = [next(live)]
        seconds = live.set_prompt("a blue square", seed=3)
        chunks.append(next(live))
        cut = live.set_prompt(cut=True)
        chunks += [next(live), next(live.fork())]
    assert ([len(chunk) for chunk in chunks], seconds, cut) == ([21, 16, 21, 16], 21 / 24, 37 / 24)
    cues = [Cue(0, "a red circle"), Cue(seconds, "a blue square", seed=3), Cue(cut, cut=True)]
    assert np.array_equal(np.concatenate(chunks), pipe(cues, **FIRST, num_frames=74).frames)

    saving, arguments = pipe.variant("save_every_seconds=0"), FIRST | LAST | {"num_frames": 50}
    next(saving.stream(cues[:2], **arguments, resume=tmp_path))
    resumed = np.concatenate(list(saving.stream(cues[:2], **arguments, resume=tmp_path)))
    assert np.array_equal(resumed, pipe(cues[:2], **arguments).frames)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:kv= has no effect", "ignore:The text encoder cannot read")
@pytest.mark.parametrize(
    "method",
    [
        "preset=balanced",
        "preset=turbo",
        "preset=flowcache",
        "reuse=teacache",
        "reuse=first_block",
        "reuse=motioncache reuse.tokens_from_step=2 reuse.threshold=0.2",
        "reuse=forecast reuse.guidance_every=2",
        "quant=int8",
    ],
)
def test_shortcuts_stay_near_the_exact_run_and_leave_the_image(sky, pipe, relative_error, method):
    arguments = sky.embeds | FIRST | LAST | {"num_frames": 29, "num_inference_steps": 12, "output_type": "latent"}
    exact, quick = pipe(**arguments).latents, pipe.variant(*method.split())(**arguments).latents
    assert relative_error(quick, exact) < 0.3
    assert torch.equal(quick[:, :, 0], exact[:, :, 0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::inference.MagiflowWarning")
def test_a_quantised_video_from_an_image_is_made_again_from_its_record(sky, tmp_path):
    FIRST["image"].save(image := tmp_path / "first.png")
    quant = ("quant=int8", "quant.prompts=[]", "quant.steps=2", "quant.size=32")
    assert main(["generate", "a", *sky.overrides, *quant, "--image", str(image), "-o", str(tmp_path / "a.mp4")]) == 0
    assert main(["generate", "--like", str(tmp_path / "a.mp4"), "-o", str(tmp_path / "b.mp4")]) == 0
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()


def test_what_cannot_work_is_refused(sky, pipe, small_wan):
    for refused, message in (
        (lambda: pipe.session("a", **LAST), "last_image is for a video's end"),
        (lambda: pipe.check("a", **FIRST, num_frames=1), "is the image alone"),
        (lambda: pipe.check("a", prefix_latents=torch.zeros(1, 16, 6, 4, 6)), "6 given latent frames leave none"),
        (lambda: record_attention(pipe, "a"), "cannot follow chunks that overlap"),
        (lambda: small_wan.pipeline().check("a", **LAST), "longlive cannot end on a given image"),
    ):
        with pytest.raises(InputError, match=message):
            refused()


@pytest.mark.slow
def test_the_command_takes_both_images_repeats_them_and_never_replaces_them(sky, tmp_path, capsys):
    first, last, video = tmp_path / "first.png", tmp_path / "last.gif", tmp_path / "a.mp4"
    FIRST["image"].save(first), LAST["last_image"].save(last)
    command = [
        "generate",
        "a red circle",
        *sky.overrides,
        *SYNCHRONOUS,
        "--image",
        str(first),
        "--last-image",
        str(last),
    ]
    assert main([*command, "-o", str(video)]) == 0
    again = ["generate", "--like", str(video), "-o", str(tmp_path / "b.mp4")]
    assert main(again) == 0
    assert video.read_bytes() == (tmp_path / "b.mp4").read_bytes()
    assert main([*command, "-o", str(last), "--overwrite"]) != 0
    FIRST["image"].save(last)
    assert main(again) != 0
    errors = capsys.readouterr().err
    assert "which is an input" in errors
    assert "name it with --last-image" in errors
