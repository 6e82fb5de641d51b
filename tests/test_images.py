import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fededauth_models import images, labelling
from fededauth_models.folders import read_folder
from fededauth_models.images import UnreadableImageError, opened, read_photo
from fededauth_protocol.errors import InputError
from fededauth_protocol.subject import Subject


def read_image(path, size):
    with opened(path) as file:
        return read_photo(file, size).pixels


@pytest.fixture
def chip(train):
    return Image.fromarray(train.pixels[0])


@pytest.mark.parametrize(
    ("mode", "kind", "options", "tolerance"),
    [
        ("RGB", "PNG", {}, 0),
        ("RGB", "BMP", {}, 0),
        ("RGB", "TIFF", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGBA", "PNG", {}, 0),
        ("CMYK", "TIFF", {}, 0),
        ("RGB", "JPEG", {"quality": 95, "subsampling": 0}, 3),
        ("CMYK", "JPEG", {"quality": 95}, 3),
    ],
)
def test_the_same_pixels_in_any_form(chip, tmp_path, mode, kind, options, tolerance):
    path = tmp_path / "芯片 1.JPG"
    chip.convert(mode).save(path, kind, **options)
    assert np.abs(read_image(path, 64) - np.asarray(chip, int)).mean() <= tolerance


@pytest.mark.parametrize("full_scale", [4095, 65535])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_grey_is_scaled_and_not_clipped(chip, tmp_path, full_scale, suffix):
    grey = np.asarray(chip.convert("L"))
    Image.fromarray(np.rint(grey / 255 * full_scale).astype("u2")).save(tmp_path / f"a.{suffix}")
    Image.fromarray(grey.astype("u2") * ((full_scale + 1) // 256)).save(tmp_path / f"b.{suffix}")
    for name in "ab":
        assert np.array_equal(read_image(tmp_path / f"{name}.{suffix}", 64)[..., 1], grey)


def write_deep_colour(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, _ = values.shape
    if path.suffix == ".png":
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)]
        chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
        framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return
    deflated = "deflated" in path.name
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflated else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0\x08\0\0\0\x09\0" + entries + bytes(4) + data)


@pytest.mark.parametrize("full_scale", [4095, 65535])
@pytest.mark.parametrize("name", ["a.png", "a.tif", "deflated.tif"])
def test_deep_colour_is_scaled_too(chip, tmp_path, full_scale, name):
    write_deep_colour(tmp_path / name, np.rint(np.asarray(chip) / 255 * full_scale))
    assert np.array_equal(read_image(tmp_path / name, 64), chip)


def test_a_palette_and_transparency_change_nothing_that_is_seen(chip, tmp_path):
    (few := chip.quantize(64)).save(tmp_path / "palette.bmp")
    assert np.array_equal(read_image(tmp_path / "palette.bmp", 64), few.convert("RGB"))
    clear = np.dstack([chip, np.full((64, 64), 255, np.uint8)])
    clear[:8, :, 3] = 0
    Image.fromarray(clear).save(tmp_path / "clear.png")
    assert np.array_equal(
        read_image(tmp_path / "clear.png", 64), clear[..., :3] * (clear[..., 3:] > 0)
    )


def test_exif_rotation_is_applied(chip, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    chip.rotate(90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png", 64), chip)


def test_an_oversize_image_is_refused(chip, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_MEGAPIXELS", 0.001)
    chip.save(tmp_path / "a.png")
    with pytest.raises(UnreadableImageError, match="megapixels"):
        read_image(tmp_path / "a.png", 64)


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "PNG")


def test_a_folder_as_labs_keep_it_reads_like_a_clean_one(chip, tmp_path):
    save(chip, tmp_path / "clean/authentic/1.png")
    save(chip.rotate(90), tmp_path / "clean/counterfeit/2.png")
    save(chip, tmp_path / "messy/Genuine/lot 7/z.PNG")
    save(chip.rotate(90), tmp_path / "messy/FAKE/a")
    for clutter in ("Thumbs.db", "FAKE/.DS_Store", "FAKE/._a", "Genuine/desktop.ini"):
        (tmp_path / "messy" / clutter).write_text("clutter")
    (tmp_path / "messy/FAKE/loop").symlink_to(tmp_path / "messy/FAKE")
    messy = read_folder(tmp_path / "messy", Subject())
    assert messy.digest() == read_folder(tmp_path / "clean", Subject()).digest()
    assert messy.skipped == ()


def test_unreadable_files_are_named_and_the_rest_is_read(chip, tmp_path, caplog):
    save(chip, tmp_path / "authentic/good.png")
    (tmp_path / "authentic/cut.png").write_bytes(
        (tmp_path / "authentic/good.png").read_bytes()[:900]
    )
    (tmp_path / "authentic/empty\x1b.png").touch()
    (tmp_path / "authentic/link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "authentic/pipe.png")
    save(chip, tmp_path / "loose.png")
    result = read_folder(tmp_path, Subject())
    assert result.files == ("authentic/good.png",)
    assert {skip.file: skip.reason for skip in result.skipped} == {
        "authentic/cut.png": "truncated",
        "authentic/empty\\x1b.png": "not a PNG, JPEG, TIFF, BMP or WebP image",
        "authentic/link.png": "not a file",
        "authentic/pipe.png": "not a file",
        "loose.png": "not in a class folder",
    }
    assert "cut.png: truncated" in caplog.text


def test_a_wrong_folder_is_named(chip, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent does not exist"):
        read_folder(tmp_path / "absent", Subject())
    save(chip, tmp_path / "a.png")
    with pytest.raises(InputError, match="has no class folders"):
        read_folder(tmp_path, Subject())
    save(chip, tmp_path / "unsure/a.png")
    with pytest.raises(InputError, match="unsure is not a class folder"):
        read_folder(tmp_path, Subject())
    (tmp_path / "unsure").rename(tmp_path / "authentic")
    monkeypatch.setattr(labelling, "MAX_SITE_IMAGES", 0)
    with pytest.raises(InputError, match="the limit"):
        read_folder(tmp_path, Subject())


@pytest.mark.parametrize(
    ("classes", "folders"),
    [
        (("good", "re-marked"), ("GOOD", "Re-Marked ")),
        (("良品", "défaut"), ("良品", "de\u0301faut")),
        (("fake", "counterfeit"), ("fake", "fakes")),
    ],
)
def test_a_federation_names_its_classes_and_sets_the_size(tmp_path, classes, folders):
    for label, folder in enumerate(folders):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (64, 64), (label, 0, 0)).save(tmp_path / folder / "a.png")
    images = read_folder(tmp_path, Subject(image_size=48, classes=classes))
    assert images.pixels.shape == (2, 48, 48, 3)
    assert sorted(images.labels) == [0, 1]
    assert list(images.labels) == list(images.pixels[:, 0, 0, 0])
    save(Image.new("RGB", (8, 8)), tmp_path / "authentic/a.png")
    with pytest.raises(InputError, match=f"subfolders {classes[0]} and {classes[1]}"):
        read_folder(tmp_path, Subject(classes=classes))


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\\b", "a\n", "a ", "$x$", "x" * 41, "GOOD"])
def test_a_class_name_must_suit_a_folder(name):
    with pytest.raises(InputError, match="class"):
        Subject(classes=("good", name))


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_few_bytes_that_claim_many_pixels_are_not_decoded(tmp_path):
    Image.new("L", (4000, 3000)).save(tmp_path / "blank.png")
    assert not read_image(tmp_path / "blank.png", 32).any()
    Image.new("RGB", (8, 8)).save(tmp_path / "small.bmp")
    data = bytearray((tmp_path / "small.bmp").read_bytes())
    data[18:26] = 2 * (12_000).to_bytes(4, "little")
    (tmp_path / "small.bmp").write_bytes(data)
    with pytest.raises(InputError, match="too few bytes for 12000 x 12000 pixels"):
        read_image(tmp_path / "small.bmp", 32)
