"""The calls whose files release 91c7963 stored. `python tests/released/stored_91c7963.py` under it wrote them."""

import contextlib
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file

import inference
from inference.cli.main import main

DATA = Path(__file__).parents[1] / "data" / "released" / "91c7963"
WAN_CHECKPOINTS = Path(__file__).parents[1] / "data" / "wan" / "checkpoints"
NANO = ("progress=false", "device=cpu", "num_frames=16")
BATCH = ("generate", "--batch", "prompts.txt", "-o", "batch", "seed=0,1", "num_inference_steps=4", *NANO)
WAN = (
    "model=longlive",
    "model.weights=longlive/models/longlive_base.pt",
    "model.config=longlive/config.json",
    "model.vae.path=vae",
    "model.lora_alpha=8",
    "model.dtype=float32",
    "model.sampler.steps=[1000,500]",
    "height=32",
    "width=32",
    "num_frames=81",
    "progress=false",
    "device=cpu",
    "save_every_seconds=0",
)
"""These paths are relative to `WAN_CHECKPOINTS`, since a state holds them."""
WAN_METHODS = {"native": (), "heads": ("kv=importance", "kv.allocation=heads")}


def wan_stream(name, folder):
    rows = torch.linspace(-1, 1, 2 * 3 * 24).reshape(2, 1, 3, 24)
    pipe = inference.load(*WAN, *WAN_METHODS[name])
    return pipe.stream(prompt_embeds=[(0, rows[0]), (3.5, rows[1])], resume=folder)


def write():
    DATA.mkdir()
    with contextlib.chdir(DATA):
        Path("prompts.txt").write_text("a red circle moves right\n")
        main(list(BATCH))
        main(["generate", "a blue square moves up", "-o", "fast", "preset=fast", "kv=digest", "seed=5", *NANO])
    expected = {}
    with contextlib.chdir(WAN_CHECKPOINTS):
        for name in WAN_METHODS:
            stream = wan_stream(name, DATA / f"resume-{name}")
            chunks = stream.latents()
            made = list(islice(chunks, 4))
            stream.resume.interval = 1e9
            expected[name] = torch.cat([*made, *chunks], 1)
    save_file(expected, DATA / "expected.safetensors")


if __name__ == "__main__":
    write()
