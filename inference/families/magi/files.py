"""The files of a MAGI-1 release, and where each is found."""

from pathlib import Path
from urllib.error import URLError

from inference.checkpoint.locate import download, is_remote, local
from inference.errors import InputError
from inference.families.magi.settings import BASE_WEIGHTS, DISTILLED_WEIGHTS, FP8_WEIGHTS

T5_FOLDER = "t5-v1_1-xxl"
SPECIAL_TOKENS_SHA256 = "b54bc664d5f4a722dfd8bb22201c025df61f22acddc07c0a2529d7b5cd6be5a7"
DIT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
VAE_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
T5_FILES = (
    "config.json",
    "pytorch_model-*.bin",
    "pytorch_model.bin.index.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer_config.json",
)


def dit_folder(location: str, variant: str) -> Path:
    """`location` is the weights folder or its parent."""
    key = "model.weights"
    if is_remote(location):
        return download(f"{location.removesuffix('/' + variant)}/{variant}", DIT_FILES, key)
    path = local(location, key)
    if (path / variant).is_dir():
        return path / variant
    kinds = {BASE_WEIGHTS: "base", DISTILLED_WEIGHTS: "distilled", FP8_WEIGHTS: "distilled FP8"}
    found = [kind for name, kind in kinds.items() if path.name == name != variant or (path / name).is_dir()]
    if found:
        also = ", or set model.fp8=true" if kinds[FP8_WEIGHTS] in found else ""
        raise InputError(
            f"{path} holds {' and '.join(found)} weights, but this model needs {kinds.get(variant, variant)} ones "
            f"({variant}/). Choose the model= that matches them{also}."
        )
    return path


def vae_folder(location: str) -> Path:
    key = "model.vae.path"
    return download(location, VAE_FILES, key) if is_remote(location) else local(location, key)


def t5_folder(location: str) -> Path:
    """`location` is the T5 folder or its parent."""
    key = "model.text_encoder.path"
    if is_remote(location):
        return download(f"{location.removesuffix('/' + T5_FOLDER)}/{T5_FOLDER}", T5_FILES, key)
    path = local(location, key)
    return path / T5_FOLDER if (path / T5_FOLDER).is_dir() else path


def special_tokens_file(location: str, cache_dir: str) -> Path:
    """A URL must serve the release's own file."""
    key = "model.special_tokens"
    if not is_remote(location):
        return local(location, key)
    path = Path(cache_dir).expanduser() / "special_tokens.npz"
    if not path.exists():
        from torch.hub import download_url_to_file

        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            download_url_to_file(location, str(path), hash_prefix=SPECIAL_TOKENS_SHA256)
        except (URLError, RuntimeError) as error:
            raise InputError(f"Cannot download {location}: {error}. Set {key} to a local copy.") from error
    return path
