import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from inference import InputError
from inference.config.compose import compose, quoted
from inference.families.magi.layout import MagiLayout
from inference.quant.formats import format_for


@pytest.mark.parametrize("name", ["4.5B_base", "4.5B_distill_quant", "24B_base", "24B_distill_quant"])
def test_expected_tensors_are_the_releases(parity, name):
    settings = compose([f"model=magi_{name.lower()}"])
    specs = MagiLayout(settings.model.shape).tensors(torch.bfloat16, format_for(settings))
    ours = [f"{s.name}\t{'x'.join(map(str, s.shape))}\t{str(s.dtype).removeprefix('torch.')}" for s in specs]
    assert sorted(ours) == sorted((parity / f"release/{name}.tensors.tsv").read_text().splitlines())


@pytest.fixture
def hub(parity, tmp_path, monkeypatch):
    """A stand-in for the hub, laid out like the release with the small checkpoints. Returns what was fetched."""
    repo, snapshot = tmp_path / "repo", tmp_path / "snapshot"
    for source, target in (("dit_a", "magi/4.5B_base"), ("vae", "vae"), ("t5", "t5")):
        shutil.copytree(parity / "checkpoints" / source, repo / "ckpt" / target)
    t5 = repo / "ckpt/t5/t5-v1_1-xxl"
    weights = load_file(t5 / "model.safetensors")
    torch.save(weights, t5 / "pytorch_model-00001-of-00001.bin")
    shards = ", ".join(f'"{name}": "pytorch_model-00001-of-00001.bin"' for name in weights)
    (t5 / "pytorch_model.bin.index.json").write_text(f'{{"metadata": {{}}, "weight_map": {{{shards}}}}}')
    (t5 / "model.safetensors").unlink()
    (t5 / "nested").mkdir()
    (t5 / "nested/config.json").write_text("{}")
    fetched = set()

    def snapshot_download(repo_id, allow_patterns):
        assert repo_id == "sand-ai/MAGI-1"
        for name in (str(path.relative_to(repo)) for path in repo.rglob("*") if path.is_file()):
            if any(fnmatch(name, pattern) for pattern in allow_patterns) and name not in fetched:
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(repo / name, snapshot / name)
                fetched.add(name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


def test_the_hub_path_fetches_only_what_is_needed(case, hub, relative_error):
    case, released = case("base_t2v"), compose(["model=magi_4.5b_base"]).model
    pipe = case.pipeline(
        f"model.weights={quoted(released.weights)}",
        f"model.vae.path={quoted(released.vae['path'])}",
        f"model.text_encoder.path={quoted(released.text_encoder['path'])}",
    )
    out = pipe(case.info["prompt"], latents=case.tensors["noise"])
    assert relative_error(out.latents, case.tensors["latents"]) <= case.info["tolerance"]
    folders = {name.rpartition("/")[0] for name in hub}
    assert folders == {"ckpt/magi/4.5B_base/inference_weight", "ckpt/vae", "ckpt/t5/t5-v1_1-xxl"}


def test_an_unreachable_hub_names_the_remedy(case, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    case = case("distill_one_chunk")
    with pytest.raises(InputError, match=r"no route.*model\.weights to a local copy"):
        case.run(case.pipeline("model.weights=hf://sand-ai/MAGI-1/ckpt/magi/4.5B_distill"))


def test_the_weights_folder_itself_can_be_named(case, parity):
    case = case("distill_one_chunk")
    named = case.pipeline(f"model.weights={quoted(parity / 'checkpoints/dit_a/inference_weight.distill')}")
    assert torch.equal(case.run(named).latents, case.run().latents)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("dit_b", r"seems to be a MAGI-1 DiT with \d+ layers of width"),
        ("dit_a/inference_weight", "holds base weights, but this model needs distilled"),
        ("t5/t5-v1_1-xxl", "seems to be a T5 text encoder"),
        ("vae", "model.safetensors is missing"),
        ("nowhere", "does not exist"),
    ],
)
def test_a_wrong_checkpoint_is_named(case, parity, folder, message):
    case = case("distill_one_chunk")
    with pytest.raises(InputError, match=message):
        case.run(case.pipeline(f"model.weights={quoted(parity / 'checkpoints' / folder)}"))


def test_truncated_and_stacked_checkpoints_are_named(case, parity, tmp_path):
    case, file = case("distill_one_chunk"), tmp_path / "model.safetensors"
    file.write_bytes((parity / "checkpoints/dit_a/inference_weight.distill/model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        case.run(case.pipeline(f"model.weights={quoted(tmp_path)}"))
    save_file({"videodit_blocks.layers.self_attention.linear_proj.weight": torch.zeros(2)}, file)
    with pytest.raises(InputError, match=r"MAGI-1\.1"):
        case.run(case.pipeline(f"model.weights={quoted(tmp_path)}"))
