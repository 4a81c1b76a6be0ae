"""Store the results that `magiflow check` compares with. Run it after nano's weights change, and only then.

python -m scripts.check_cases

They come from the exact fp32 path on a CPU, which the parity tests hold against upstream's own outputs.
"""

import torch
from safetensors.torch import save_file

import inference
from inference.core.resources import bundled
from inference.families.magi.cases import CASES_FILE, OVERRIDES

PROMPT = "a red circle moves right"


def main() -> None:
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for index, (name, overrides) in enumerate(OVERRIDES.items()):
        pipe = inference.load(*overrides, "device=cpu", "progress=false")
        geometry = pipe.settings.geometry
        tensors["prompt_embeds"] = rows = pipe.encode_prompts([PROMPT])[0][None]
        shape = geometry.latent_shape(geometry.latent_frames(pipe.settings.num_frames))
        tensors[f"{name}.noise"] = noise = torch.randn(1, *shape, generator=generator).half()
        out = pipe(prompt_embeds=rows, latents=noise.float())
        tensors[f"{name}.latents"] = out.latents
        if index == 0:
            tensors[f"{name}.frames"] = torch.tensor(out.frames[: geometry.chunk_pixel_frames])
    path = bundled("assets") / CASES_FILE
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


if __name__ == "__main__":
    main()
