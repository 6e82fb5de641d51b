"""The one image reader: any common file becomes a square of 8-bit RGB."""

import warnings
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fededauth_protocol.errors import InputError

Pixels = NDArray[np.uint8]
"""Height x width x 3, or a stack of those."""

MAX_MEGAPIXELS = 150
# Otherwise a few damaged bytes could ask for gigabytes. A plain PNG packs at most 1,032 to a byte.
_ANY_FILE, _PIXELS_PER_BYTE = 2_000_000, 2000
# Told by content, never by extension. Pillow's other formats include ones that run programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


class Stack(Protocol):
    """Images by their rows: an array of them, or a file."""

    def __getitem__(self, rows: NDArray[Any], /) -> Pixels: ...


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}.")
        self.reason = reason


def read_image(path: Path, size: int) -> Pixels:
    """Upright, with any transparency laid over black, and resized whole to size x size."""
    rgba = read_rgba(path, size)
    black = Image.new("RGBA", rgba.size, "black")
    return np.asarray(Image.alpha_composite(black, rgba).convert("RGB"))


def read_rgba(path: Path, size: int) -> Image.Image:
    too_large = f"larger than {MAX_MEGAPIXELS} megapixels"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_MEGAPIXELS * 1e6:
                raise UnreadableImageError(path, too_large)
            if file.width * file.height > _ANY_FILE + _PIXELS_PER_BYTE * path.stat().st_size:
                claim = f"{file.width} x {file.height} pixels"
                raise UnreadableImageError(path, f"damaged or blank (too few bytes for {claim})")
            file.draft(None, (4 * size, 4 * size))  # A JPEG decodes far faster at a smaller scale.
            ImageOps.exif_transpose(file, in_place=True)
            image = _to_eight_bits(file)
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
            return image.resize((size, size), Image.Resampling.BICUBIC).convert("RGBA")
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "not a PNG, JPEG, TIFF, BMP or WebP image") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = "truncated" if "truncated" in str(error).lower() else f"damaged ({error})"
        raise UnreadableImageError(path, getattr(error, "strerror", None) or reason) from None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow clips deep grey images to white. Cameras also put 12 bits in a 16-bit file."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    full_scales = (1, 255, 4095, 65535) if image.mode == "F" else (4095, 65535)
    full_scale = next((scale for scale in full_scales if values.max() <= scale), values.max())
    return Image.fromarray((values.clip(0) * (255 / full_scale)).round().astype(np.uint8))
