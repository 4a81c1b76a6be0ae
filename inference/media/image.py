"""Reading an image as a viewer shows it, at the size of the video."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from inference.errors import InputError, refusing, require, warn
from inference.media.colours import Colours, png_colours
from inference.media.stream import MAX_PIXELS, Stream

_HEIF_STARTS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1", b"ftypmsf1")
_COLOUR_REMEDY = "Export it as sRGB, or set check_colours=false to take its values as they are."
_SRGB_CHROMATICITY = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)  # x and y of white, red, green and blue


def open_image(source: Any, check_colours: bool = True) -> Image.Image:
    """Return a path, PIL image, array or tensor as an image that is upright, and in sRGB over white.

    Colours that cannot be converted are refused. Without `check_colours` they are taken as they are stored.
    """
    if isinstance(source, Image.Image):
        return _as_displayed(source, "The image", check_colours)
    if isinstance(source, str | os.PathLike):
        return _from_file(os.fspath(source), check_colours)
    if hasattr(source, "__array__"):
        return _as_displayed(_from_array(_channels_last(source)), "The image array", check_colours)
    raise InputError(f"The image is a {type(source).__name__}. Give a path, a PIL image, an array or a tensor.")


def read_image(source: Any, height: int, width: int, fit: str = "crop", check_colours: bool = True) -> np.ndarray:
    """Return the image as it is displayed, as uint8 [height, width, 3].

    `fit` says how another aspect ratio is met: "crop" keeps the centre, "stretch" distorts.
    """
    image = open_image(source, check_colours)
    if fit == "crop":
        return np.array(ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS))
    return np.array(image.resize((width, height), Image.Resampling.LANCZOS))


def _from_file(path: str, check_colours: bool) -> Image.Image:
    try:
        # MAX_PIXELS is the limit, so Pillow's warning of a lower one is of no use.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), _opened(path) as image:
            return _as_displayed(image, f"Image '{path}'", check_colours)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"Image '{path}' has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except FileNotFoundError:
        raise InputError(f"Image '{path}' does not exist. Check the path.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # Pillow and libheif raise all these
        raise InputError(f"Cannot read image '{path}': {str(error).strip()}. Give a complete image file.") from None


def _opened(path: str) -> Image.Image:
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        with open(path, "rb") as file:
            if file.read(12)[4:] in _HEIF_STARTS:
                return _opened_heif(path)
        raise InputError(f"'{path}' is not an image that Pillow reads. Use PNG, JPEG, WebP or HEIC.") from None


def _opened_heif(path: str) -> Image.Image:
    remedy = "Run `pip install pillow-heif`, or export it as JPEG."
    with refusing(f"Image '{path}' is a HEIC photo, which needs the heic extra. {remedy}", ImportError):
        import pillow_heif
    photo = pillow_heif.open_heif(path)
    _check_size(photo.size, f"Image '{path}'")
    return photo.to_pillow()


def _channels_last(source: Any) -> np.ndarray:
    """A tensor is [C, H, W], as in diffusers, and an array is [H, W, C]. Either may be in a batch of one."""
    if source.ndim == 4 and len(source) == 1:
        source = source[0]
    if not hasattr(source, "detach"):  # a tensor, told without importing torch
        return np.asarray(source)
    array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    return np.moveaxis(array, 0, -1) if array.ndim == 3 and len(array) in (1, 3, 4) else array


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"The image array has shape {array.shape}. Give [height, width] or [height, width, 3 or 4].")
    if array.dtype in (np.uint8, np.uint16):
        return Image.fromarray(array if array.dtype == np.uint8 else _eight_bits(array))
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        return Image.fromarray(np.rint(array * 255).astype(np.uint8))
    raise InputError(
        f"The image array is {array.dtype} from {array.min()} to {array.max()}. "
        "Give uint8, uint16, or floats from 0 to 1."
    )


def _eight_bits(array: np.ndarray) -> np.ndarray:
    return (array >> 8).astype(np.uint8)


def _check_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    require(0 < width * height <= MAX_PIXELS, f"{name} is {width}x{height}. Scale it to 1 to {MAX_PIXELS:,} pixels.")


def _colours_of(image: Image.Image, name: str, check_colours: bool) -> Colours | bytes | None:
    """Return what says how to show the image's values: named colours, an ICC profile, or nothing for sRGB."""
    file = getattr(image, "filename", "")
    if image.format == "PNG" and os.path.isfile(file) and (colours := png_colours(Path(file))):
        return colours  # the PNG standard puts it before a profile
    if profile := image.info.get("icc_profile"):
        return bytes(profile)
    if numbers := image.info.get("nclx_profile"):  # a HEIC's
        return Colours.numbered(numbers["color_primaries"], numbers["transfer_characteristics"])
    chromaticity = image.info.get("chromaticity", _SRGB_CHROMATICITY)
    has_other_primaries = not np.allclose(np.resize(chromaticity, 8), _SRGB_CHROMATICITY, atol=0.02)
    has_other_gamma = abs(image.info.get("gamma", 1 / 2.2) - 1 / 2.2) > 0.05
    require(
        not check_colours or "srgb" in image.info or not (has_other_primaries or has_other_gamma),
        f"{name} gives its own gamma or primaries, but no profile, so its colours would be off. {_COLOUR_REMEDY}",
    )
    return None


def _as_displayed(image: Image.Image, name: str, check_colours: bool) -> Image.Image:
    _check_size(image.size, name)
    profile = _colours_of(image, name, check_colours)
    avif = getattr(image, "filename", "") if image.format == "AVIF" and not profile else ""
    image = ImageOps.exif_transpose(image)
    if avif:
        image = _with_tagged_colours(image, Stream.open(Path(avif)), check_colours)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips 16-bit grey instead of scaling it
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    elif image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit values with no fixed white. Save it as an 8- or 16-bit PNG.")
    base = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return _to_srgb(image.convert(base), profile, name)
    image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(_to_srgb(image.convert(base), profile, name), mask=image.getchannel("A"))
    return canvas


def _with_tagged_colours(image: Image.Image, stream: Stream, check_colours: bool) -> Image.Image:
    """An AVIF can name its colours as a video does, which Pillow ignores and ffmpeg reads."""
    if stream.colours.is_srgb:
        return image
    if stream.shown_size != image.size:  # the stream is one tile of a grid
        require(not check_colours, f"The colours of the tiled AVIF '{stream.path}' would be off. {_COLOUR_REMEDY}")
        return image
    [pixels] = stream.decode(image.size, count=1)
    converted = Image.fromarray(pixels)
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


def _to_srgb(image: Image.Image, profile: Colours | bytes | None, name: str) -> Image.Image:
    if isinstance(profile, Colours) and not profile.is_srgb:
        return Image.fromarray(profile.to_srgb(np.asarray(image.convert("RGB")), name))
    if isinstance(profile, bytes):
        try:
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        except ImageCms.PyCMSError as error:  # viewers ignore such a profile too, so the picture is the one they show
            warn(f"{name} has an unusable colour profile ({error}), so its colours are taken as sRGB.")
        else:
            assert converted is not None  # None only when converting in place
            return converted
    return image.convert("RGB")
