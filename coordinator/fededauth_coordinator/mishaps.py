"""Photos that went wrong, made from good ones. The release learns from them what to refuse."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import ndimage

from fededauth_models.images import Pixels
from fededauth_protocol.release import Flaw
from fededauth_protocol.tensors import Array


def usable(image: Array, random: Generator) -> Array:
    """As another sound camera might have taken it."""
    softened = _smooth(image, random.uniform(0, 0.8) * len(image) / 64)
    lit = 255 * (softened / 255) ** np.exp(random.uniform(-0.35, 0.35))
    return np.asarray(lit * random.uniform(0.87, 1.13, 3) * _shading(len(image), 0.12, random))


def blank(image: Array, random: Generator) -> Array:
    """An empty stage, or a chip that is far too dark or too bright to see."""
    if random.random() < 0.25:
        return np.asarray(image * random.uniform(0.005, 0.05))
    grey = random.choice([random.uniform(0, 255), 0, 255], p=[0.7, 0.15, 0.15])
    colour = grey + random.normal(0, random.choice([0, 5, 50]), 3)
    trace = (image - image.mean((0, 1))) * random.uniform(0, 0.03) * random.integers(2)
    return np.asarray(colour * _shading(len(image), random.choice([0, 0.1, 0.4]), random) + trace)


def blurred(image: Array, random: Generator) -> Array:
    """Out of focus, or shaken."""
    scale = len(image) / 64
    if random.random() < 0.35:
        return _smooth(image, scale * np.exp(random.uniform(np.log(1.5), np.log(6))))
    angle = random.choice([0, np.pi / 2, random.uniform(0, np.pi)])
    reach = scale * np.exp(random.uniform(np.log(3.5), np.log(11)))
    kernel = np.zeros((2 * round(reach) + 1,) * 2)
    path = np.outer([np.sin(angle), np.cos(angle)], np.linspace(-reach, reach, 99))
    np.add.at(kernel, tuple(np.rint(path + round(reach)).astype(int)), 1 / 99)
    return np.asarray(ndimage.convolve(image, kernel[..., None]))


def glare(image: Array, random: Generator) -> Array:
    """A lamp's reflection that burns out a tenth of the photo or more, or overexposure."""
    if random.random() < 0.2:
        return np.asarray(
            image * random.uniform(1, 3) + random.uniform(235, 255) - np.median(image)
        )
    points = np.mgrid[0 : 1 : len(image) * 1j, 0 : 1 : len(image) * 1j].T - random.uniform(
        0.1, 0.9, 2
    )
    stretch = np.linalg.qr(random.normal(size=(2, 2)))[0] * [1, random.choice([1, 1, 0.6, 0.05])]
    distance = np.linalg.norm(points @ stretch, random.choice([2, 2, 2, np.inf]), axis=-1)
    distance /= np.quantile(distance, random.uniform(0.08, 0.6))
    light = 2 ** (1 - np.minimum(distance ** random.choice([2, 2, 4, 30]), 99))
    return np.asarray(image + (255 - image * random.integers(2)) * light[..., None])


def unfamiliar(image: Array, random: Generator) -> Array:
    """Not one chip that fills the picture."""
    scenes = (*2 * (_shapes, _clouds, _crowd, _crowd), _shapes, _pattern, _distant, _page)
    return scenes[random.integers(len(scenes))](image, random)


MISHAPS: dict[Flaw, Callable[[Array, Generator], Array]] = {
    "blank": blank,
    "blurred": blurred,
    "glare": glare,
    "unfamiliar": unfamiliar,
}


def reshoot(
    pixels: Pixels, count: int, change: Callable[[Array, Generator], Array], random: Generator
) -> Pixels:
    """With the same noise and compression whatever the change, so that these tell nothing.

    The photos take turns, in their order.
    """
    shots = []
    for row in np.arange(count) % len(pixels):
        scene = change(np.rot90(pixels[row], int(random.integers(4))).astype(float), random)
        noise = random.choice([0, 0, 1, 2, 4, 8 if change is blank else 3])
        shot, file = _picture(random.normal(scene, noise)), io.BytesIO()
        if random.random() < 0.3:
            shot.save(file, "JPEG", quality=int(random.integers(55, 96)))
            shot = Image.open(file)
        shots.append(np.asarray(shot))
    return np.stack(shots)


def _picture(image: Array) -> Image.Image:
    return Image.fromarray(np.rint(image).clip(0, 255).astype(np.uint8))


def _smooth(image: Array, sigma: float) -> Array:
    return np.asarray(ndimage.gaussian_filter(image, (sigma, sigma, 0)))


def _shading(size: int, strength: float, random: Generator) -> Array:
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    terms = np.stack([x, y, (x * x + y * y) / 2], -1) @ random.uniform(-strength, strength, 3)
    return np.asarray(1 + terms[..., None])


def _colours(count: int, random: Generator) -> Array:
    """Of one scene: a tint, with more or less contrast and variety round it."""
    greys = random.normal(0, random.uniform(15, 80), (count, 1))
    hues = random.normal(0, random.choice([3, 20, 60]), (count, 3))
    return np.asarray(random.uniform(50, 200) + random.normal(0, 25, 3) + greys + hues)


def _shapes(image: Array, random: Generator) -> Array:
    """Overlapping shapes of all sizes have the statistics of everyday photos."""
    count = int(random.choice([6, 30, 80, 200]))
    colours = [tuple(colour) for colour in _colours(count + 1, random).clip(0, 255).astype(int)]
    pen = ImageDraw.Draw(canvas := Image.new("RGB", (192, 192), colours.pop()))
    for colour in colours:
        radii = np.exp(random.uniform(np.log(3), np.log(70)) + random.normal(0, 0.4, 2))
        centre = random.uniform(0, 192, 2)
        box = [*(centre - radii), *(centre + radii)]
        getattr(pen, random.choice(["ellipse", "ellipse", "rectangle", "line"]))(box, colour)
        if random.random() < 0.3:
            pen.polygon((centre + random.normal(0, 1, (3, 2)) * radii).ravel().tolist(), colour)
    shapes = np.asarray(canvas.resize(image.shape[:2]))
    share = random.uniform(0, 0.5)
    return np.asarray((1 - share) * shapes + share * _clouds(image, random))


def _clouds(image: Array, random: Generator) -> Array:
    """Noise, from white to smooth, and with or without a grain."""
    across, down = np.meshgrid(*[np.fft.fftfreq(len(image))] * 2)
    frequency = np.hypot(across * random.choice([1, 1, 8]), down) + 1 / len(image)
    spectrum = np.fft.fft2(random.normal(size=(3, *image.shape[:2])))
    fields = np.fft.ifft2(spectrum / frequency ** random.choice([0, 0.5, 1, 1.5])).real
    colours = _colours(4, random)
    mixing = (colours[1:] - colours[0]) / fields.std() / 2
    return np.asarray(colours[0] + np.rot90(fields.T, int(random.integers(2))) @ mixing)


def _pattern(image: Array, random: Generator) -> Array:
    """Stripes, checks and grids."""
    y, x = np.mgrid[: len(image), : len(image)] * 2 * np.pi / random.uniform(2.5, len(image) / 2)
    angle = random.choice([0, np.pi / 2, random.uniform(0, np.pi)])
    one, other = (np.cos(x * np.cos(a) + y * np.sin(a)) for a in (angle, angle + np.pi / 2))
    waves = [one, np.sign(one), np.sign(one * other), np.sign(np.maximum(one, other) - 0.7)]
    colours = _colours(2, random)
    return np.asarray(colours[0] + waves[random.integers(4)][..., None] * (colours[1] - colours[0]))


def _crowd(image: Array, random: Generator) -> Array:
    """Many parts, as in a tray, or on a board with its tracks, pads and print."""
    masks = ((20, 105, 55), (70, 110, 65), (25, 70, 140), (140, 35, 35), *2 * [(45, 45, 45)])
    board = random.normal(masks[random.integers(len(masks))], 12) * random.uniform(0.6, 1.4)
    ground = _colours(1, random)[0] if random.random() < 0.2 else board
    canvas = _picture(ground + (_shapes(image, random) - 128) * random.uniform(0, 0.4))
    pen = ImageDraw.Draw(canvas := canvas.resize((192, 192)))
    metal = random.uniform(120, 250)
    for _ in range(random.integers(15, 130)):
        start, shine = random.uniform(0, 192, 2), (int(metal * random.uniform(0.6, 1)),) * 3
        end = start + random.integers(-1, 2, 2) * random.uniform(5, 60)
        pen.line([*start, *end], tuple((ground * 1.4).astype(int)), 2)
        pad = random.uniform(2, 10, 2)
        pitch = random.permutation([pad.max() * random.uniform(1.3, 2), 0])
        for corner in end + np.outer(range(random.choice([0, 1, 1, 2, 2, 4, 8])), pitch):
            pen.rounded_rectangle([*corner, *(corner + pad)], 3, shine)
        if random.random() < 0.1:
            pen.circle(start.tolist(), random.uniform(4, 14), "black", shine, 4)
    for _ in range(random.integers(2, 14)):
        sides = np.exp(random.uniform(np.log(8), np.log(100), 2)).astype(int)
        place = random.integers(-10, 170, 2)
        canvas.paste(_picture(image).resize(sides.tolist()), (int(place[0]), int(place[1])))
        if random.random() < 0.5:
            pen.rectangle([*place, *(place + sides)], None, (int(metal),) * 3, 3)
    if random.random() < 0.2:
        surround = (int(np.clip(random.normal(128, 200), 0, 255)),) * 3
        canvas = canvas.rotate(random.uniform(0, 90), expand=True, fillcolor=surround)
    tint = random.uniform(0.75, 1.15, 3)
    return np.asarray(np.asarray(canvas.resize(image.shape[:2])) * tint)


def _distant(image: Array, random: Generator) -> Array:
    """A chip that was not cropped, because its ground is too much like it or too busy."""
    canvas = _picture([blank, _clouds, _pattern][random.integers(3)](image, random))
    sides = (len(image) * random.uniform(0.1, 0.5, 2)).astype(int)
    canvas.paste(
        _picture(image).resize(sides.tolist()), random.integers(len(image) - sides).tolist()
    )
    return np.asarray(canvas)


def _page(image: Array, random: Generator) -> Array:
    """Paperwork or a screen, with far more lines than a marking has."""
    paper, height = int(random.integers(200, 256)), int(random.integers(8, 20))
    pen = ImageDraw.Draw(canvas := Image.new("RGB", (192, 192), (paper,) * 3))
    letters = random.choice([*"aeioutnshrdl0123    "], (192 // height, 50))
    pen.multiline_text((6, 4), "\n".join(map("".join, letters)), "black", font_size=height)
    return np.asarray(canvas.resize(image.shape[:2]))
