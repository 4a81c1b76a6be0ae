"""The files of the causal Wan releases, and where each is found."""

from pathlib import Path, PurePosixPath

from inference.checkpoint.locate import download, is_remote, local
from inference.errors import InputError

BESIDE_THE_WEIGHTS = "auto"
LORA = "lora.pt"
QUANTISED = "quantised"
QUANTISED_INDEX = "model.safetensors.index.json"
ORIGINAL_VAE = "Wan2.1_VAE.pth"
DIFFUSERS_VAE = "diffusion_pytorch_model.safetensors"
TEXT_FILES = ("text_encoder/*", "tokenizer/*")


def _file(location: str, names: list[str], key: str) -> Path:
    """`location` is the file, or a folder that has it under one of these names. The hub must have the first."""
    if is_remote(location):
        is_file = location.endswith((".pt", ".pth", ".json"))
        folder, name = location.rsplit("/", 1) if is_file else (location, names[0])
        return local(str(download(folder, [name], key) / name), key)
    path = local(location, key)
    for found in (path, *(path / name for name in names)):
        if found.is_file():
            return found
    raise InputError(f"{path} has no {names[0]}. Correct {key}.")


def config_file(location: str) -> Path:
    return _file(location, ["config.json"], "model.config")


def weights_file(location: str, name: str) -> Path:
    """The `.pt` file, which is `name` in its repository; or the index of a checkpoint that `quantize` wrote."""
    names = [name, PurePosixPath(name).name, f"{QUANTISED}/{QUANTISED_INDEX}", QUANTISED_INDEX]
    return _file(location, names, "model.weights")


def lora_location(lora: str, weights: str, name: str) -> str:
    if lora != BESIDE_THE_WEIGHTS:
        return lora
    file = weights if weights.endswith(".pt") else f"{weights}/{name}"
    return f"{file.rpartition('/')[0]}/{LORA}" if is_remote(weights) else str(weights_file(weights, name).parent / LORA)


def lora_file(location: str) -> Path:
    return _file(location, [f"models/{LORA}", LORA], "model.lora")


def vae_file(location: str) -> Path:
    """Wan's own file, or the weights in a diffusers folder."""
    key = "model.vae.path"
    if is_remote(location) and not location.endswith(".pth"):
        location = str(download(location, ["config.json", DIFFUSERS_VAE], key))
    return _file(location, [ORIGINAL_VAE, DIFFUSERS_VAE, f"vae/{DIFFUSERS_VAE}"], key)


def text_folder(location: str) -> Path:
    """`location` is the encoder's folder or its parent."""
    key = "model.text_encoder.path"
    if is_remote(location):
        location = str(download(location.removesuffix("/text_encoder"), TEXT_FILES, key))
    path = local(location, key)
    return path / "text_encoder" if (path / "text_encoder").is_dir() else path


def tokenizer_folder(encoder: Path) -> Path:
    beside = encoder.absolute().parent / "tokenizer"
    return beside if beside.is_dir() else encoder
