"""The one image reader: any common file becomes a square of 8-bit RGB that shows the chip."""

import hashlib
import math
import os
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fededauth_models.cropping import cut, find_chip
from fededauth_protocol.errors import InputError

Pixels = NDArray[np.uint8]
"""Height x width x 3, or a stack of those."""

MAX_MEGAPIXELS = 150
# Otherwise a few damaged bytes could ask for gigabytes. A plain PNG packs at most 1,032 to a byte.
_ANY_FILE, _PIXELS_PER_BYTE = 2_000_000, 2000
# Told by content, never by extension. Pillow's other formats include ones that run programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
NOT_AN_IMAGE = "not a PNG, JPEG, TIFF, BMP or WebP image"
_TOO_LARGE = f"larger than {MAX_MEGAPIXELS} megapixels"
_CROPPED, _SCENE_SIDES = 1.2, 5
"""As multiples of the size that is asked for."""

# Odd metadata does the pixels no harm. Threads read at once, so this cannot be switched per file.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Stack(Protocol):
    """Images by their rows: an array of them, or a file."""

    def __getitem__(self, rows: NDArray[Any], /) -> Pixels: ...


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Photo:
    pixels: Pixels
    scene: Image.Image
    """The whole photo, upright, and perhaps reduced."""
    corners: tuple[tuple[float, float], ...] | None
    """Of the chip, as shares of the scene's width and height. None if the whole scene is used."""
    crowded: bool
    """Whether it shows more than one chip."""

    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.pixels.tobytes()).digest()

    def reduced(self, side: int) -> Photo:
        """With a scene that is cheap to keep."""
        return replace(self, scene=self.scene.reduce(max(1, max(self.scene.size) // side)))


def read_rgba(path: Path, size: int) -> Image.Image:
    """With its transparency, and never cropped."""
    with opened(path) as file:
        image = _decode(file, _SCENE_SIDES * size)[0]
    return image.resize((size, size), Image.Resampling.BICUBIC).convert("RGBA")


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Whatever then goes wrong with the file becomes an `UnreadableImageError`."""
    try:
        if not path.is_file():  # A pipe would block for ever.
            raise UnreadableImageError(path, "not a file")
        with path.open("rb") as file:
            yield file
    except (_TooLargeError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(path, getattr(error, "reason", _TOO_LARGE)) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, NOT_AN_IMAGE) from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        reason = "truncated" if "truncated" in str(error).lower() else f"damaged ({error})"
        raise UnreadableImageError(path, getattr(error, "strerror", None) or reason) from None


def read_photo(file: BinaryIO, size: int) -> Photo:
    """Upright, laid over black, cropped to the chip, and resized to size x size.

    A photo that is hardly larger than that is taken to be cropped already.
    """
    scene, full_width = _scene(file, _SCENE_SIDES * size)
    frame, crowded = find_chip(scene) if max(scene.size) > _CROPPED * size else (None, False)
    if frame is None:
        whole = scene.resize((size, size), Image.Resampling.LANCZOS, reducing_gap=4)
        return Photo(np.asarray(whole), scene, None, False)
    lack = 1.5 * size / min(frame.width, frame.height)
    if lack > 1 and scene.width < full_width:  # The chip is a small part of a reduced JPEG.
        finer = _scene(file, math.ceil(lack * min(scene.size)))[0]
        frame, scene = find_chip(finer)[0] or frame.scaled(finer.width / scene.width), finer
    shares = (np.array(frame.corners()) / scene.size).round(4).tolist()
    return Photo(np.asarray(cut(scene, frame, size)), scene, (*map(tuple, shares),), crowded)


class _TooLargeError(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason


def _scene(file: BinaryIO, least: int) -> tuple[Image.Image, int]:
    image, full_width = _decode(file, least)
    if image.mode == "RGBA":
        black = Image.new("RGB", image.size)
        black.paste(image, mask=image)
        image = black
    return image, full_width


def _decode(file: BinaryIO, least: int) -> tuple[Image.Image, int]:
    """Upright RGB or RGBA, and its width at full scale. A JPEG decodes far faster when reduced."""
    length = file.seek(0, os.SEEK_END)
    source = Image.open(file, formats=_FORMATS)
    pixels, width = source.width * source.height, source.width
    if pixels > MAX_MEGAPIXELS * 1e6:
        raise _TooLargeError(_TOO_LARGE)
    if pixels > _ANY_FILE + _PIXELS_PER_BYTE * length:
        claim = f"{source.width} x {source.height} pixels"
        raise _TooLargeError(f"damaged or blank (too few bytes for {claim})")
    if source.format in ("JPEG", "MPO"):
        source.draft(None, (least, least))
    scale, deep = width / source.width, any(map(_other_bytes, source.tile))
    ImageOps.exif_transpose(source, in_place=True)
    image = _deep_colour(source, file) if deep else _deep_grey(source)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode), round(scale * image.width)


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow would clip it to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    return Image.fromarray(_to_eight_bits(values, (1,) if image.mode == "F" else ()))


def _deep_colour(high: Image.Image, file: BinaryIO) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly black for 12 bits.

    Decoded again with the byte order reversed, it gives the low one.
    """
    if np.asarray(high)[..., :3].max() > 4095 >> 8:
        return high
    low = Image.open(file, formats=_FORMATS)
    low.tile = [_other_bytes(tile) or tile for tile in low.tile]
    ImageOps.exif_transpose(low, in_place=True)
    values = 256 * np.asarray(high, np.float32) + np.asarray(low)
    return Image.fromarray(_to_eight_bits(values[..., :3]))


def _other_bytes(tile: Any) -> Any:
    """For a tile of 16-bit colour, the same in the other byte order."""
    raw, *rest = [tile.args] if isinstance(tile.args, str) else tile.args or [""]
    if not (found := re.fullmatch("(RGB[AX]?;16)([BLN])", str(raw))):
        return None
    is_big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
    raw = found[1] + ("L" if is_big else "B")
    return tile._replace(args=(raw, *rest) if rest else raw)


def _to_eight_bits(values: NDArray[np.float32], also: tuple[int, ...] = ()) -> Pixels:
    """Cameras put 8 or 12 bits in a 16-bit file, and do not say so."""
    peak = values.max()
    full_scale = next((one for one in (*also, 255, 4095, 65535) if peak <= one), peak)
    # 256 equal steps, so that a level gives the same byte whether it was shifted or scaled up.
    return np.asarray((values * (256 / (full_scale + (full_scale > 1)))).clip(0, 255), np.uint8)
