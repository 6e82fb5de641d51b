"""Labels from folders and sheets, and `data check`."""

import json
import shutil

import pytest
from PIL import Image

from fededauth_models.folders import read_folder
from fededauth_protocol.errors import InputError
from fededauth_protocol.subject import Subject
from parties import fededauth

FILES = {"lot 1/007.png": 0, "lot 1/café, 2.PNG": 1, "lot 2/b.png": 1}


@pytest.fixture
def photos(tmp_path):
    for shade, file in enumerate(FILES):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        Image.new("RGB", (64, 64), (shade, 9, 9)).save(tmp_path / file)
    return tmp_path


def labels_in(folder):
    images = read_folder(folder, Subject())
    return dict(zip(images.files, images.labels.tolist(), strict=True))


PLAIN = 'file,label\nlot 1/007.png,authentic\n"lot 1/café, 2.PNG",counterfeit\nlot 2/b.png,fake\n'


@pytest.mark.parametrize(
    "sheet",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode("mac-roman"),
        PLAIN.replace("é", "e\u0301").encode(),
        "sep=;\r\nLot list;;\r\n;;\r\nNote;Label ;File name\r\n5 µm;Genuine;7\r\n"
        ";FAKE;Café, 2.png\r\n;fake;C:\\Photos\\lot 2\\B.png\r\n;;\r\n".encode("cp1252"),
    ],
)
def test_labels_from_a_sheet_as_excel_saves_it(photos, sheet):
    (photos / "Labels.CSV").write_bytes(sheet)
    assert labels_in(photos) == FILES
    assert labels_in((photos / "Labels.CSV").rename(photos / "march.csv")) == FILES


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        (PLAIN.encode("utf-16"), "Save it as CSV UTF-8"),
        (b"file,label\nb.png,1\n", "line 2: the label '1' is neither"),
        (b"file,label\nb.png,fake\nlot 2/b.png,real\n", "line 3: .* other label"),
        (b"file,label\n007.png,fake\n", "could be 'lot 1/007.png' or 'lot 2/007.png'"),
        (b"b.png,fake\n", "no header row with the columns file and label"),
        (b"file,label,label\nb.png,fake,real\n", "two columns named label"),
    ],
)
def test_an_ambiguous_sheet_is_refused_with_the_cause(photos, sheet, message):
    shutil.copy(photos / "lot 1/007.png", photos / "lot 2")
    (photos / "labels.csv").write_bytes(sheet)
    with pytest.raises(InputError, match=message):
        labels_in(photos)


def test_class_folders_may_lie_within_lot_folders_but_not_within_each_other(photos):
    for lot, name in (("lot 1", "Genuine"), ("lot 2", "fake")):
        (photos / lot).rename(photos / name)
        (photos / lot).mkdir()
        (photos / name).rename(photos / lot / name)
    assert sorted(labels_in(photos).values()) == [0, 0, 1]
    (photos / "lot 2").rename(photos / "original")
    with pytest.raises(InputError, match="both classes"):
        labels_in(photos)


def test_data_check_names_everything_that_is_wrong(photos):
    (photos / "lot 1").rename(photos / "authentic")
    (photos / "lot 2").rename(photos / "unsure")
    (photos / "fake").mkdir()
    Image.open(photos / "authentic/007.png").save(photos / "authentic/copy.bmp")
    shutil.copy(photos / "authentic/café, 2.PNG", photos / "fake/again.png")
    (photos / "fake/cut.png").write_bytes((photos / "fake/again.png").read_bytes()[:60])
    (photos / "Thumbs.db").touch()
    (photos / "notes.txt").touch()
    found = json.loads(fededauth("data", "check", photos, "--json").stdout)
    assert "unsure is not a class folder" in found.pop("faults")[0]
    assert found == {
        "counts": {"authentic": 3, "counterfeit": 1},
        "cropped": 0,
        "duplicates": [["authentic/007.png", "authentic/copy.bmp"]],
        "conflicts": [["authentic/café, 2.PNG", "fake/again.png"]],
        "unreadable": [{"file": "fake/cut.png", "reason": "truncated"}],
        "unlabelled": [{"file": "notes.txt", "reason": "not in a class folder"}],
    }
    assert "3 authentic and 1 counterfeit images" in fededauth("data", "check", photos).stdout
