"""The pictures in a report. However large the lot, it keeps a bounded number."""

import base64
import heapq
import io
from dataclasses import dataclass, field
from itertools import count
from typing import get_args

import numpy as np
from PIL import Image, ImageDraw

from fededauth_agent.inspection.findings import Part, Verdict, View
from fededauth_models.detector import Detector
from fededauth_models.images import Photo, Pixels
from fededauth_models.parallel import in_parallel

MOST_FLAGGED, MOST_UNASSESSED, MOST_CLEAR = 200, 100, 500
"""Photos of each kind of part. Of the flagged ones it keeps those with the highest scores."""

_SIDE = 160
_HEAT_COLOUR = np.array([255, 70, 0])


@dataclass
class Picture:
    view: View
    pixels: Pixels
    scene: str | None
    """The whole photo with the crop drawn in, if it was cropped."""
    heat: str | None = None

    @property
    def chip(self) -> str:
        return _data_url(Image.fromarray(self.pixels))


@dataclass(order=True)
class Plate:
    rank: tuple[float, int]
    part: Part = field(compare=False)
    pictures: list[Picture] = field(compare=False)


@dataclass
class _Shelf:
    room: int
    plates: list[Plate] = field(default_factory=list)

    def offer(self, rank: tuple[float, int], part: Part, photos: list[Photo]) -> None:
        """When it is full, the lowest ranks go."""
        if self.room >= len(photos) or (self.plates and rank > self.plates[0].rank):
            pairs = zip(part.views, photos, strict=True)
            pictures = [Picture(view, photo.pixels, _scene(photo)) for view, photo in pairs]
            heapq.heappush(self.plates, Plate(rank, part, pictures))
            self.room -= len(photos)
            while self.room < 0:
                self.room += len(heapq.heappop(self.plates).pictures)


class Gallery:
    def __init__(self) -> None:
        flagged, unassessed, clear = map(_Shelf, (MOST_FLAGGED, MOST_UNASSESSED, MOST_CLEAR))
        self.flagged, self.unassessed, self.clear = flagged.plates, unassessed.plates, clear.plates
        self._shelves = dict(
            zip(get_args(Verdict), (clear, unassessed, flagged, flagged), strict=True)
        )
        self._order = count(0, -1)

    def add(self, part: Part, photos: list[Photo]) -> None:
        shelf = self._shelves[part.verdict]
        score = part.score if shelf.plates is self.flagged else 0
        shelf.offer((score, next(self._order)), part, photos)

    def finish(self, detector: Detector) -> None:
        for plates in (self.flagged, self.unassessed, self.clear):
            plates.sort(reverse=True)
        pictures = (one for plate in self.flagged for one in plate.pictures)
        flagged = [one for one in pictures if one.view.verdict in ("review", "suspect")]
        for picture, heat in zip(
            flagged, in_parallel(lambda one: _heat(one.pixels, detector), flagged), strict=True
        ):
            picture.heat = heat


def _scene(photo: Photo) -> str | None:
    if photo.corners is None:
        return None
    scene = photo.scene.copy()
    scene.thumbnail((_SIDE, _SIDE))
    corners = [(x * scene.width, y * scene.height) for x, y in photo.corners]
    for colour, width in (("black", 3), ("yellow", 1)):
        ImageDraw.Draw(scene).line([*corners, corners[0]], colour, width)
    return _data_url(scene)


def _heat(pixels: Pixels, detector: Detector) -> str:
    """Over the chip in grey, so that the colour is not taken for the chip's own."""
    heat, grey = (
        np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))[..., None]
        for image in (Image.fromarray(detector.heat(pixels)), Image.fromarray(pixels).convert("L"))
    )
    opacity = 0.65 * ((heat - heat.min()) / max(np.ptp(heat), 1e-9)) ** 3
    return _data_url(Image.fromarray((grey + opacity * (_HEAT_COLOUR - grey)).astype(np.uint8)))


def _data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
