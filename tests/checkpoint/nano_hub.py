"""A hub on loopback that holds nano in the release's layout, and is reached through the hub's real client."""

import io
import json
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from inference.checkpoint.downloaded import downloaded_path
from inference.cli.main import main
from inference.support.remote import HubFiles
from inference.support.resources import bundled
from scripts.checks.rehearsal.hub import Hub, Served

NANO = bundled("assets") / "nano"
REMOTE = ("model.root=hf://some/one/ckpt", "model.special_tokens=builtin://nano/special_tokens.npz")
DIT, VAE = "ckpt/inference_weight.distill/model.safetensors", "ckpt/vae/diffusion_pytorch_model.safetensors"
T5 = "ckpt/t5/t5-v1_1-xxl"


@pytest.fixture(scope="module")
def release():
    files = {f"ckpt/{p.relative_to(NANO).as_posix()}": p.read_bytes() for p in NANO.rglob("*") if p.is_file()}
    del files[f"{T5}/model.safetensors"]
    weights, shard = load_file(NANO / "t5/t5-v1_1-xxl/model.safetensors"), "pytorch_model-00001-of-00001.bin"
    torch.save(weights, pickled := io.BytesIO())
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, shard)}
    files |= {f"{T5}/{shard}": pickled.getvalue(), f"{T5}/pytorch_model.bin.index.json": json.dumps(index).encode()}
    files[f"{T5}/t5-v1_1-xxl/config.json"] = b"{}"
    return {name: Served.of(content) for name, content in files.items()}


def download_from(hub, cache, monkeypatch):
    """Send the hub's client to this loopback hub, with no token, and give it an empty cache."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@pytest.fixture
def hub(release, tmp_path, monkeypatch):
    with Hub("some/one", release) as hub:
        download_from(hub, tmp_path / "hub", monkeypatch)
        hub.waits = []
        for module in ("inference.checkpoint.network", "huggingface_hub.utils._http"):
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=hub.waits.append))
        yield hub


def download(*arguments):
    return main(["download", *REMOTE, *arguments])


def cached(path):
    folder, _, name = path.rpartition("/")
    return downloaded_path(HubFiles(f"hf://some/one/{folder}", (name,), "key")) / name


def only_error(capsys):
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "error:" in line]
    return line
