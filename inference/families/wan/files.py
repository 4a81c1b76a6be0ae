"""The files of the causal Wan releases, and where each is found. A location is a file or a folder that has it."""

from pathlib import Path, PurePosixPath

from inference.checkpoint.locate import fetched, is_remote, local
from inference.errors import InputError
from inference.support.remote import HubFiles

BESIDE_THE_WEIGHTS = "auto"
LORA = "lora.pt"
QUANTISED_INDEX = "model.safetensors.index.json"
ORIGINAL_VAE, DIFFUSERS_VAE = "Wan2.1_VAE.pth", "diffusion_pytorch_model.safetensors"
WEIGHTS_BYTES, LORA_BYTES, VAE_BYTES = 5_676_000_000, 2_800_000_000, 508_000_000
UMT5_BYTES, TOKENIZER_BYTES = 22_724_000_000, 21_500_000


def _on_hub(location: str, name: str, key: str, size: int = 0) -> list[HubFiles]:
    """One file, which is `name` unless the location is a file's. Nothing for a local location."""
    if not is_remote(location):
        return []
    file = location if location.endswith((".pt", ".pth", ".json")) else f"{location.rstrip('/')}/{name}"
    folder, name = file.rsplit("/", 1)
    return [HubFiles(folder, (name,), key, size)]


def _file(remote: list[HubFiles], location: str, names: list[str], key: str) -> Path:
    if remote:
        return fetched(remote[0]) / remote[0].names[0]
    path = local(location, key)
    for found in (path, *(path / name for name in names)):
        if found.is_file():
            return found
    raise InputError(f"{path} has no {names[0]}. Correct {key}.")


def config_file(location: str) -> Path:
    return _file(_on_hub(location, "config.json", "model.config"), location, ["config.json"], "model.config")


def remote_weights(location: str, name: str) -> list[HubFiles]:
    return _on_hub(location, name, "model.weights", WEIGHTS_BYTES)


def weights_file(location: str, name: str) -> Path:
    """The `.pt` file, which is `name` in its repository; or the index of a checkpoint that `quantize` wrote."""
    names = [name, PurePosixPath(name).name, f"quantised/{QUANTISED_INDEX}", QUANTISED_INDEX]
    return _file(remote_weights(location, name), location, names, "model.weights")


def lora_location(lora: str | None, weights: str, name: str) -> str | None:
    """None if there is none to merge, as for a quantised checkpoint, which has it merged already."""
    remote = remote_weights(weights, name)
    if not lora or (not remote and weights_file(weights, name).name == QUANTISED_INDEX):
        return None
    if lora != BESIDE_THE_WEIGHTS:
        return lora
    return f"{remote[0].location}/{LORA}" if remote else str(weights_file(weights, name).with_name(LORA))


def remote_lora(location: str) -> list[HubFiles]:
    return _on_hub(location, f"models/{LORA}", "model.lora", LORA_BYTES)


def lora_file(location: str) -> Path:
    return _file(remote_lora(location), location, [LORA, f"models/{LORA}"], "model.lora")


def remote_vae(location: str) -> list[HubFiles]:
    if is_remote(location) and not location.endswith(".pth"):
        return [HubFiles(location, (DIFFUSERS_VAE, "config.json"), "model.vae.path", VAE_BYTES)]
    return _on_hub(location, ORIGINAL_VAE, "model.vae.path", VAE_BYTES)


def vae_file(location: str) -> Path:
    """Wan's own file, or the weights in a diffusers folder."""
    names = [ORIGINAL_VAE, DIFFUSERS_VAE, f"vae/{DIFFUSERS_VAE}"]
    return _file(remote_vae(location), location, names, "model.vae.path")


def remote_text(location: str) -> list[HubFiles]:
    if not is_remote(location):
        return []
    root, key = location.rstrip("/").removesuffix("/text_encoder"), "model.text_encoder.path"
    return [
        HubFiles(f"{root}/text_encoder", ("config.json", "model*.safetensors*"), key, UMT5_BYTES),
        HubFiles(f"{root}/tokenizer", ("tokenizer.json", "*token*.json"), key, TOKENIZER_BYTES),
    ]


def text_folder(location: str) -> Path:
    """`location` is the encoder's folder or its parent."""
    if folders := [fetched(remote) for remote in remote_text(location)]:
        return folders[0]
    path = local(location, "model.text_encoder.path")
    return path / "text_encoder" if (path / "text_encoder").is_dir() else path


def tokenizer_folder(encoder: Path) -> Path:
    beside = encoder.absolute().parent / "tokenizer"
    return beside if beside.is_dir() else encoder
