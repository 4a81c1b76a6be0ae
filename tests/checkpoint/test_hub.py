"""Which files are downloaded, at which commit, and how they are checked and recorded."""

import json
import os

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save

import inference
from inference import InputError
from inference.checkpoint.downloaded import known_commit
from inference.checkpoint.locate import fetched
from inference.cli.main import main
from inference.config.compose import compose
from inference.engine.files import Files
from inference.engine.sampler import Sampler
from inference.support.remote import HubFiles, WebFile
from scripts.checks.rehearsal.hub import Served
from tests.checkpoint.nano_hub import DIT, NANO, REMOTE, T5, VAE, cached, download, only_error

pytestmark = pytest.mark.slow

SMALL = ("num_frames=8", "num_inference_steps=4", "device=cpu", "progress=false")
PROMPT = "a red circle moves right"


def test_after_download_a_run_needs_no_network(hub, nano, capsys):
    assert download() == 0
    assert hub.refs["main"] in capsys.readouterr().out
    assert {path.rpartition("/")[0] for path, _ in hub.fetched} == {"ckpt/inference_weight.distill", "ckpt/vae", T5}
    requests = hub.requests
    out = inference.load(*REMOTE, *SMALL)(PROMPT)
    assert hub.requests == requests
    assert np.array_equal(out.frames, nano.variant(*SMALL)(PROMPT).frames)
    assert out.record["revisions"] == {"some/one": hub.refs["main"]}


def test_a_call_fetches_only_what_it_reads(hub):
    inference.load(*REMOTE, *SMALL)(prompt_embeds=torch.zeros(1, 3, 64), output_type="latent")
    assert hub.fetched == [(DIT, 0)]


@pytest.mark.parametrize(("change", "message"), [(None, "has no diffusion_pytorch_model"), (b"1234", "damaged")])
def test_a_bad_vae_is_found_before_anything_is_denoised(hub, release, monkeypatch, change, message):
    hub.commit(
        {name: file for name, file in release.items() if name != VAE} | ({VAE: Served.of(change)} if change else {})
    )
    monkeypatch.setattr(Sampler, "advance", lambda _: pytest.fail("a step was taken"))
    with pytest.raises(InputError, match=message):
        inference.load(*REMOTE, *SMALL)(PROMPT)


def test_a_wrong_local_file_is_refused_before_any_download(hub, parity):
    with pytest.raises(InputError, match="seems to be"):
        inference.load(*REMOTE, *SMALL, f"model.weights={parity / 'checkpoints/dit_b'}")(PROMPT)
    assert hub.requests == 0


@pytest.mark.parametrize("path", [DIT, "ckpt/vae/config.json"])
def test_download_replaces_a_damaged_file(hub, path):
    download()
    content, hub.fetched = cached(path).read_bytes(), []
    cached(path).write_bytes(content[:-3] + b"xyz")
    assert download() == 0
    assert (hub.fetched, cached(path).read_bytes()) == ([(path, 0)], content)


def test_a_branch_stays_until_it_is_updated_and_a_revision_pins(hub, release):
    old, main_branch = hub.refs["main"], HubFiles("hf://some/one", (), "key")
    download()
    hub.refs["refs/pr/1"], hub.fetched = old, []
    new = hub.commit(release | {"ckpt/vae/config.json": Served.of(release["ckpt/vae/config.json"].parts[0][0] + b" ")})
    assert (download(), known_commit(main_branch)) == (0, old)
    assert (download("--update"), known_commit(main_branch)) == (0, new)
    assert hub.fetched == [("ckpt/vae/config.json", 0)]
    for revision in (old, "refs/pr/1"):
        assert download(f"model.revision={revision}") == 0
        assert Files(compose([*REMOTE, f"model.revision={revision}"])).revisions() == {"some/one": old}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.revision=v9", "no such revision"),
        ("model.root=hf://no/one", "does not offer"),
        ("model.vae.path=hf://some/one/elsewhere", "Correct model.vae.path"),
        ("model.weights=hf://", "no hub location"),
        ("magi_4.5b_distill", "write key=value"),
    ],
)
def test_bad_locations_are_named(hub, capsys, override, message):
    assert download(override) == 2
    assert message in capsys.readouterr().err


def test_a_lora_is_downloaded_recorded_and_replayed_at_its_commit(hub, small_wan, tmp_path, capsys):
    def style(value):
        return {"loras/a.safetensors": Served.of(save({"blocks.0.ffn.2.diff_b": torch.linspace(0, value, 64)}))}

    first = hub.commit(style(1.0))
    overrides = [*small_wan.overrides, "lora=[hf://some/one/loras/a.safetensors]", "lora_strength=2", "num_frames=9"]
    assert main(["download", *overrides]) == 0
    assert hub.fetched == [("loras/a.safetensors", 0)]
    requests, made = hub.requests, inference.load(*overrides)(PROMPT)
    assert (hub.requests, made.record["revisions"]) == (requests, {"some/one": first})
    made.save(tmp_path / "first.mp4")

    hub.commit(style(-1.0))
    assert main(["download", *overrides, "--update"]) == 0
    newer = inference.load(*overrides)(PROMPT)
    assert newer.record["weights"]["denoiser"] != made.record["weights"]["denoiser"]
    assert not np.array_equal(newer.frames, made.frames)
    assert main(["generate", "--like", str(tmp_path / "first.mp4"), "-o", str(tmp_path / "again")]) == 0
    assert np.array_equal([Image.open(file) for file in sorted(tmp_path.glob("again/*.png"))], made.frames)

    hub.commit({"loras/a.safetensors": Served.of(save({"blocks.9.ffn.2.diff_b": torch.ones(64)}))})
    assert main(["download", *overrides, "--update"]) == 2
    assert "made for another model" in only_error(capsys)


def test_a_revision_of_local_files_is_refused():
    with pytest.raises(InputError, match="no file of nano is on a hub"):
        compose(["model.revision=main"])


def test_without_a_hub_what_is_there_is_still_checked(hub, monkeypatch, capsys):
    download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == 0
    assert "is here and checked" in capsys.readouterr().out
    for path in (DIT, f"{T5}/spiece.model"):  # the cache's own names give both kinds of hash
        content = cached(path).read_bytes()
        cached(path).write_bytes(content[:-3] + b"xyz")
        assert download() == 2
        assert f"{cached(path)} is damaged" in capsys.readouterr().err
        cached(path).write_bytes(content)
    unlinked = cached(DIT)
    unlinked.resolve().replace(unlinked)
    assert download() == 0
    assert "1 could not be compared with their hashes" in capsys.readouterr().out
    os.unlink(cached(f"{T5}/pytorch_model-00001-of-00001.bin"))
    assert download() == 2
    assert "model.text_encoder.path to a local copy" in capsys.readouterr().err


@pytest.mark.parametrize("alpha", [8, None])
def test_a_peft_lora_comes_with_its_alpha(hub, wan_case, alpha):
    factors = {"head.head.lora_A.weight": torch.ones(2, 64), "head.head.lora_B.weight": torch.ones(64, 2)}
    config = {"adapter_config.json": Served.of(json.dumps({"lora_alpha": alpha}).encode())} if alpha else {}
    hub.commit({"adapter_model.safetensors": Served.of(save(factors))} | config)
    plain, styled = (
        compose([*wan_case("self_forcing_t2v").overrides, f"lora={lora}"]).family.open_weights()
        for lora in ("null", "hf://some/one/adapter_model.safetensors")
    )
    change = styled.read("head.head.weight", torch.float32) - plain.read("head.head.weight", torch.float32)
    torch.testing.assert_close(change, torch.full((64, 64), float(alpha or 2)))


def test_a_file_at_a_url_is_held_to_its_hash(hub, release, tmp_path):
    url, path = f"{hub.url}/some/one/resolve/main/ckpt/special_tokens.npz", tmp_path / "new/tokens.npz"
    with pytest.raises(InputError, match="another file"):
        fetched(WebFile(url, "0" * 64, path, "key"))
    path.write_bytes(b"damaged")
    file = WebFile(url, release["ckpt/special_tokens.npz"].sha256, path, "key")
    assert fetched(file).read_bytes() == (NANO / "special_tokens.npz").read_bytes()


def test_the_released_model_lists_its_special_tokens():
    keys = {remote.key for remote in Files(compose(["model=magi_4.5b_distill"])).remote()}
    assert keys == {"model.special_tokens", "model.weights", "model.text_encoder.path", "model.vae.path"}
