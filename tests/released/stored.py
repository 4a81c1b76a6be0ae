"""The calls that use stored files. `python tests/released/stored.py` under release 73dead3 wrote those files."""

import shutil
import tempfile
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file

import inference
from inference.cli.main import main

DATA = Path(__file__).parents[1] / "data" / "released"
QUIET = ("progress=false", "device=cpu", "num_inference_steps=8")
SHAPE = {"num_layers": 3, "hidden_size": 32, "ffn_hidden_size": 32, "num_attention_heads": 4, "kv_channels": 8}
TINY = (*QUIET, *(f"model.shape.{key}={value}" for key, value in SHAPE.items()), "model.shape.caption_max_length=52")
RESUMED = (*QUIET, "num_frames=32", "reuse=forecast", "kv=novelty", "kv.bits=4", "save_every_seconds=0")
PROMPT = "a green square moves up"
SCHEMES = {"int8": (), "int4": ("quant.group_size=16",), "fp8": ()}


def latents(*overrides):
    rows = torch.linspace(-1, 1, 3 * 64).reshape(1, 3, 64)
    return inference.load(*overrides)(prompt_embeds=rows, num_frames=24, output_type="latent").latents[..., ::2, ::2]


def uses(name):
    """The overrides that read one stored file."""
    if name == "onnx":
        return *TINY, "denoiser=onnx", f"denoiser.path='{DATA / name}'"
    if name == "gated_delta":
        return *QUIET, "kv=gated_delta", "kv.budget=0.5", f"kv.weights='{DATA / name}.safetensors'"
    chosen = ("model.fp8=true", "model.dtype=bfloat16") if name == "fp8" else (f"quant={name}", *SCHEMES[name])
    return *TINY, *chosen, f"model.weights='{DATA / f'quant-{name}'}'"


def write():
    from scripts.random_weights import write_random_weights

    with tempfile.TemporaryDirectory() as folder:
        weights = write_random_weights(inference.load(*TINY).settings.model, Path(folder))
        main(["export", "-o", str(DATA / "onnx"), *TINY, *weights])
        for name, keys in SCHEMES.items():
            main(["quantize", "-o", str(DATA / f"quant-{name}"), *TINY, *weights, f"quant={name}", *keys])
    shutil.copy(Path(inference.__file__).parents[1] / "assets/nano/gated_delta.safetensors", DATA)
    expected = {name: latents(*uses(name)).contiguous() for name in (*SCHEMES, "onnx", "gated_delta")}
    stream = inference.load(*RESUMED).stream(PROMPT, resume=DATA / "resume")
    chunks = stream.latents()
    made = list(islice(chunks, 2))
    stream.resume.interval = 1e9
    save_file(expected | {"resume": torch.cat([*made, *chunks], 1)}, DATA / "expected.safetensors")


if __name__ == "__main__":
    write()
