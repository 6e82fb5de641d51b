"""Put a cropped chip photo back on a bench."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

GROUNDS = ("paper", "mat", "grain", "grid", "cluttered")


def ground(kind: str, size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Unevenly lit. A mat has any colour, so a chip may be very like it."""
    y, x = np.mgrid[-1:1:96j, -1:1:128j]
    colour = np.full(3, random.uniform(190, 250)) if kind == "paper" else random.uniform(10, 220, 3)
    light = 1 + np.stack([x, y], -1) @ random.uniform(-0.1, 0.1, 2)
    light = light - random.uniform(0, 0.12) * (x * x + y * y)
    if kind == "grain":
        colour = np.array([170, 125, 80]) * random.uniform(0.8, 1.3)
        light = light * (1 + random.normal(0, 0.06, (96, 1)) + random.normal(0, 0.02, light.shape))
    image = Image.fromarray((colour * light[..., None]).clip(0, 255).astype(np.uint8)).resize(size)
    pen, (width, height) = ImageDraw.Draw(image), size
    if kind == "grid":
        for at in range(width // 30, width, width // 12):
            pen.line((at, 0, at, height), "white", 1 + width // 600)
            pen.line((0, at, width, at), "white", 1 + width // 600)
    if kind == "cluttered":
        pen.rectangle((0.1 * width, 0.94 * height, 0.6 * width, height), (230, 220, 120))
        pen.text((8, 4), "Lot 4471  x10", "black", font_size=height // 18)
    return image


def on_bench(
    chip: np.ndarray,
    kind: str,
    random: np.random.Generator,
    size: tuple[int, int] = (640, 480),
    tilt: float = 0,
) -> Image.Image:
    """With a shadow and sensor noise, anywhere near the middle, and turned by up to `tilt`."""
    bench, length = ground(kind, size, random), size[1] * random.uniform(0.25, 0.55)
    shape = (round(length), round(length * random.uniform(0.6, 1)))
    part = Image.fromarray(chip).resize(shape, Image.Resampling.LANCZOS).convert("RGBA")
    part = part.rotate(random.uniform(-tilt, tilt), Image.Resampling.BICUBIC, expand=True)
    place = ((np.array(size) - part.size) * random.uniform(0.3, 0.7, 2)).astype(int)
    shadow = Image.new("L", size)
    shadow.paste(40, (place + size[0] // 100).tolist(), part)
    bench.paste("black", mask=shadow.filter(ImageFilter.BoxBlur(size[0] // 100)))
    bench.paste(part, place.tolist(), part)
    noise = random.integers(-4, 5, (size[1], size[0], 3), np.int16)
    return Image.fromarray((np.asarray(bench) + noise).clip(0, 255).astype(np.uint8))
