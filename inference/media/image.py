"""Reading an image as a viewer shows it, at the size of the video."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from inference.errors import InputError, MagiflowWarning
from inference.media.stream import MAX_PIXELS, Stream

FITS = ("crop", "stretch")


def open_image(source: Any) -> Image.Image:
    """A path, PIL image, array or tensor as an image that is upright, and in sRGB over white."""
    if isinstance(source, Image.Image):
        return _as_displayed(source, "The image")
    if isinstance(source, str | os.PathLike):
        return _from_file(os.fspath(source))
    if hasattr(source, "__array__"):
        return _as_displayed(_from_array(_channels_last(source)), "The image array")
    raise InputError(f"The image is a {type(source).__name__}. Give a path, a PIL image, an array or a tensor.")


def read_image(source: Any, height: int, width: int, fit: str = "crop") -> np.ndarray:
    """The image as it is displayed, as uint8 [height, width, 3].

    `fit` says how another aspect ratio is met: "crop" keeps the centre, "stretch" distorts.
    """
    check_fit(fit)
    image = open_image(source)
    if fit == "crop":
        return np.array(ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS))
    return np.array(image.resize((width, height), Image.Resampling.LANCZOS))


def check_fit(fit: str) -> None:
    """Refuse an unknown way of meeting another aspect ratio."""
    if fit not in FITS:
        raise InputError(f"fit={fit!r} is unknown. Use 'crop' or 'stretch'.")


def _from_file(path: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
            with Image.open(path) as image:
                return _as_displayed(image, f"Image '{path}'")
    except Image.DecompressionBombError:
        raise InputError(f"Image '{path}' has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except FileNotFoundError:
        raise InputError(f"Image '{path}' does not exist. Check the path.") from None
    except UnidentifiedImageError:
        raise InputError(f"'{path}' is not an image that Pillow reads. Use PNG, JPEG or WebP.") from None
    except (OSError, SyntaxError) as error:  # Pillow reports a broken PNG as a SyntaxError
        raise InputError(f"Cannot read image '{path}': {error}. Give a complete image file.") from None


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
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.dtype == np.uint16:
        return Image.fromarray(_eight_bits(array))
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        return Image.fromarray(np.rint(array * 255).astype(np.uint8))
    raise InputError(
        f"The image array is {array.dtype} from {array.min()} to {array.max()}. "
        "Give uint8, uint16, or floats from 0 to 1."
    )


def _eight_bits(array: np.ndarray) -> np.ndarray:
    return (array >> 8).astype(np.uint8)


def _as_displayed(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{name} is {image.width}x{image.height}. Scale it to 1 to {MAX_PIXELS:,} pixels.")
    profile = image.info.get("icc_profile")
    avif = getattr(image, "filename", "") if image.format == "AVIF" and not profile else ""
    image = ImageOps.exif_transpose(image)
    if avif:
        image = _with_tagged_colours(image, Stream.open(Path(avif)))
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


def _with_tagged_colours(image: Image.Image, stream: Stream) -> Image.Image:
    """An AVIF can name its colours as a video does, which Pillow ignores and ffmpeg reads."""
    if stream.is_srgb:
        return image
    if stream.shown_size != image.size:  # the stream is one tile of a grid
        stream.warn_of_colours()
        return image
    [pixels] = stream.decode(image.size, count=1)
    converted = Image.fromarray(pixels)
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


def _to_srgb(image: Image.Image, profile: bytes | None, name: str) -> Image.Image:
    if profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        except ImageCms.PyCMSError as error:
            message = f"{name} has an unusable colour profile ({error}), so its colours are taken as sRGB."
            warnings.warn(message, MagiflowWarning, stacklevel=2)
        else:
            assert converted is not None  # None only when converting in place
            return converted
    return image.convert("RGB")
