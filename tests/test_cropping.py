import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benches import GROUNDS, on_bench
from fededauth_models.folders import read_folder
from fededauth_models.images import read_photo
from fededauth_protocol.subject import Subject
from fededauth_simulation.chips import MAKERS, draw_chip

rng = np.random.default_rng


def read(image, kind="BMP", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return read_photo(file, 64)


def face(seed):
    chip = draw_chip(MAKERS[seed % len(MAKERS)], rng(seed))
    picture = Image.fromarray(chip.picture().clip(0, 255).astype(np.uint8))
    return picture.resize((64, 64), box=np.add(chip.face, (4, 4, -4, -4)).tolist())


def error(photo, chip):
    return np.abs(photo.pixels - np.asarray(chip, int)).mean()


@pytest.mark.parametrize("ground", ["white", (0, 140, 70), (200, 60, 60)])
def test_a_chip_on_a_plain_ground_is_cut_out_exactly(ground):
    for seed in range(5):
        scene = Image.new("RGB", (200, 120), ground)
        scene.paste(face(seed), (30 + 20 * seed, 21))
        photo = read(scene)
        assert error(photo, face(seed)) == 0
        assert photo.corners[0] == pytest.approx((0.15 + 0.1 * seed, 21 / 120))


@pytest.mark.parametrize("ground", GROUNDS)
@pytest.mark.parametrize("tilt", [0, 35])
def test_a_chip_is_found_on_a_bench(ground, tilt):
    photos = [
        (read(on_bench(np.asarray(chip), ground, rng(seed), tilt=tilt), "JPEG", quality=92), chip)
        for seed, chip in enumerate(map(face, range(5)))
    ]
    assert sorted(error(*pair) for pair in photos)[3] < 9
    assert not any(photo.crowded for photo, _ in photos)


def test_a_chip_that_fills_the_photo_is_not_cropped_to_its_marking():
    for seed in range(20):
        assert read(face(seed).resize((400, 300))).corners is None


@pytest.mark.parametrize("marking", ["MB7055", "HD74LS02P", "NEC JAPAN\nD43100-70L\n9815B0003"])
@pytest.mark.parametrize("height", [8, 10, 12])
def test_a_bold_marking_is_not_taken_for_a_chip(marking, height):
    chip = Image.new("RGB", (96, 96), (50, 48, 52))
    style = {"font_size": height, "stroke_width": 0.6, "spacing": 0, "anchor": "mm"}
    ImageDraw.Draw(chip).multiline_text((48, 48), marking, (190, 190, 180), **style)
    assert read(chip.resize((400, 400), Image.Resampling.LANCZOS)).corners is None


def test_leads_are_not_taken_for_ground():
    for seed in range(10):
        chip = draw_chip(MAKERS[seed], rng(seed))
        scene = Image.new("RGB", (400, 300), tuple(chip.package[0, 0].astype(int)))
        scene.paste(Image.fromarray(chip.picture().clip(0, 255).astype(np.uint8)), (150, 70))
        if np.abs(chip.package[0, 0] - chip.package[64, 64]).max() > 30:
            corners = np.array(read(scene).corners) * scene.size - (150, 70)
            assert np.abs(corners[[0, 2]].ravel() - chip.face).max() < 16


def test_a_small_chip_in_a_large_jpeg_keeps_its_detail():
    scene, exif = Image.new("RGB", (3200, 2560), "white"), Image.Exif()
    scene.paste(face(1).resize((256, 256), Image.Resampling.LANCZOS), (1203, 901))
    exif[0x0112] = 6
    assert error(read(scene.rotate(90, expand=True), "JPEG", quality=95, exif=exif), face(1)) < 4


def test_two_chips_in_one_photo_are_noticed():
    scene = Image.new("RGB", (300, 150), "white")
    scene.paste(face(0), (40, 40))
    assert not read(scene).crowded
    scene.paste(face(1), (180, 50))
    assert read(scene).crowded


def test_training_gets_the_same_crop(tmp_path):
    (tmp_path / "authentic").mkdir()
    scene = on_bench(np.asarray(face(2)), "mat", rng(2), tilt=20)
    scene.save(tmp_path / "authentic/a.bmp")
    assert read(scene).corners
    assert np.array_equal(read_folder(tmp_path, Subject()).pixels[0], read(scene).pixels)


def test_no_shape_or_content_breaks_the_search():
    random = rng(0)
    for _ in range(150):
        size = np.exp(random.uniform(0, 6.3, 2)).astype(int)
        scene = Image.new("RGB", size.tolist(), tuple(random.integers(256, size=3)))
        for _ in range(random.integers(4)):
            block = Image.new("RGBA", random.integers(1, size + 1).tolist(), "navy")
            block = block.rotate(random.choice([0, random.uniform(0, 90)]), expand=True)
            scene.paste(block, random.integers(-size // 4, size).tolist(), block)
        assert read(scene).pixels.shape == (64, 64, 3)
