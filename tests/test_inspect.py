"""`inspect` and its reports, with a real release."""

import csv
import hashlib
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import fededauth as api
from benches import on_bench
from browser import shown_images
from fededauth_agent.inspection import gallery, report
from fededauth_protocol.files import write_json
from parties import fededauth
from unusable import spoil

HOSTILE = "=HYPERLINK(1)<img src=x onerror=alert(1)>;@芯片.png"
WORDS = '+1\n</title><script>alert(1)</script>"{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def chips(released, train):
    """Photos that the model has not seen, and is sure of: sound ones, and counterfeits."""
    pixels, labels = train.pixels[256:], train.labels[256:]
    readings = released.detector(pixels)
    order = [row for row in np.argsort(readings.scores) if readings.flaws[row] is None]
    sound, fakes = ([row for row in order if labels[row] == label] for label in (0, 1))
    return pixels[sound[:30]], pixels[fakes[::-1][:6]]


def save(folder, images, name="{:02}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / name.format(number))
    return folder


def test_the_verdict_follows_the_lot(released, chips, tmp_path):
    lot = save(tmp_path / "lot", chips[0])
    clean = api.inspect(lot, **released.arguments)
    assert (clean.verdict, clean.complete, len(clean.parts)) == ("no-indication", True, 30)
    save(lot / "tray 2", chips[1][:1])
    assert api.inspect(lot, **released.arguments).verdict == "review"
    save(lot / "tray 2", chips[1])
    result = json.loads(fededauth("inspect", lot, *released.options, "--json").stdout)
    assert (result["verdict"], result["skipped"]) == ("suspect", [])
    suspects = [part for part in result["parts"] if part["verdict"] == "suspect"]
    assert [part["file"] for part in suspects] == [f"tray 2/{n:02}.png" for n in range(6)]
    expected = released.detector(chips[1]).scores
    assert [part["score"] for part in suspects] == pytest.approx(expected, abs=1e-5)
    digest = hashlib.sha256((lot / "tray 2/00.png").read_bytes()).hexdigest()
    assert suspects[0]["views"][0]["digest"] == f"sha256:{digest}"


def test_unusable_photos_are_not_assessed_and_usable_ones_are(released, train):
    pixels = train.pixels[256:]
    assert sum(flaw is not None for flaw in released.detector(pixels).flaws) <= 0.04 * len(pixels)
    named = {"blank": "blank", "defocused": "blurred", "glare": "glare", "noise": "unfamiliar"}
    for kind, spoilt in spoil(pixels[:20], [], seed=0):
        flaws = released.detector(spoilt).flaws
        assert flaws.count(None) <= 2, kind
        assert kind not in named or flaws.count(named[kind]) > 12


def test_what_was_left_out_is_in_the_verdict(released, chips, tmp_path):
    lot = save(tmp_path, chips[0])
    (lot / "notes.txt").write_text("Tray 4")
    (lot / "Thumbs.db").touch()
    (lot / "cut.png").write_bytes((lot / "00.png").read_bytes()[:900])
    Image.new("RGB", (64, 64), "grey").save(lot / "empty.png")
    result = api.inspect(lot, **released.arguments)
    assert (result.verdict, result.complete, result.counts.total) == ("no-indication", False, 32)
    assert "1 of the parts could not be assessed, and 2 of the files" in result.statement
    assert [skipped.file for skipped in result.skipped] == ["cut.png", "notes.txt"]
    for number in range(3):
        (lot / f"IMG_{number}.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert "The lot cannot be assessed" in fededauth("inspect", lot, *released.options).stdout


def test_a_lot_with_nothing_to_read_still_gives_json(released, tmp_path):
    assert "no files" in fededauth("inspect", tmp_path, *released.options, expect=2).stderr
    os.mkfifo(tmp_path / "pipe.png")
    result = json.loads(fededauth("inspect", tmp_path, *released.options, "--json").stdout)
    assert (result["verdict"], result["parts"]) == ("cannot-assess", [])


def test_a_part_gets_the_worst_verdict_of_its_views(released, chips, tmp_path):
    for part in ("good", "bad", "cut"):
        save(tmp_path, chips[0][:2], part + "_view{}.png")
    save(tmp_path, chips[1][:1], "bad_bottom.png")
    (tmp_path / "cut_bottom.png").write_bytes(b"\x89PNG")
    parts = api.inspect(tmp_path, **released.arguments).parts
    assert [(part.part, part.verdict, len(part.views)) for part in parts] == [
        ("bad", "suspect", 3),
        ("cut", "cannot-assess", 2),
        ("good", "no-indication", 2),
    ]
    assert parts[0].file == "bad_bottom.png"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("model", "not the model that the coordinator signed"),
        ("threshold", "not signed by coordinator"),
        ("signer", "not signed by coordinator"),
        ("unsigned", "not a signed release"),
        ("no model", "is missing"),
    ],
)
def test_a_changed_or_unsigned_release_is_refused(
    released, federation, chips, tmp_path, harm, message
):
    folder, trust = shutil.copytree(released.folder, tmp_path / "release"), released.trust
    record = json.loads((folder / "release.json").read_text())
    if harm == "model":
        (folder / "model.onnx").write_bytes(released.model + b"\0")
    elif harm == "threshold":
        record["text"] = record["text"].replace('"unusable":', '"unusable":1')
        write_json(folder / "release.json", record)
    elif harm == "signer":
        trust = federation.folder / "lab-a/trust.json"
    else:
        (folder / {"unsigned": "release.json", "no model": "model.onnx"}[harm]).unlink()
    with pytest.raises(api.InputError, match=message):
        api.inspect(save(tmp_path / "lot", chips[0][:1]), model=folder, trust=trust)


def test_a_release_does_not_vouch_for_itself(released, tmp_path):
    result = fededauth("inspect", ".", "--model", released.folder, cwd=tmp_path, expect=2)
    assert "--trust" in result.stderr


def test_the_reports_show_everything_and_keep_text_as_text(released, chips, tmp_path, page):
    lot = save(tmp_path / "lot", chips[0][:4])
    Image.fromarray(chips[1][0]).save(lot / HOSTILE)
    on_bench(chips[0][5], "paper", np.random.default_rng(0)).save(lot / "007_top.jpg", quality=95)
    (lot / os.fsdecode(b"-bad\xff\x1b.png")).touch()
    files = {"report": tmp_path / "a.html", "csv": tmp_path / "a.csv"}
    words = dict.fromkeys(("lot", "operator", "note"), WORDS)
    result = api.inspect(lot, **released.arguments, **files, **words)
    page.goto(files["report"].as_uri())
    assert shown_images(page) == 6 + 1 + result.counts.flagged
    assert page.locator("script").count() == 0
    text = page.inner_text("body")
    digests = (released.record.model, result.images, result.parts[0].views[0].digest[7:])
    for expected in (HOSTILE, WORDS, result.statement, result.id, "Approved by", *digests):
        assert expected in text
    assert page.get_by_alt_text("with the crop").count() == 1
    assert 2 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 4

    with files["csv"].open(encoding="utf-8-sig", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert rows["'" + HOSTILE.replace(";", ";'")]["verdict"] == "suspect"
    assert rows["'-bad\\xff\\x1b.png"]["verdict"] == "skipped"
    assert (rows["007_top.jpg"]["part"], rows["00.png"]["operator"]) == ("'007", "'" + WORDS)
    assert HOSTILE in [part.file for part in result.parts]


def test_a_large_lots_report_keeps_the_worst_parts(released, chips, tmp_path, monkeypatch):
    for name in ("MOST_FLAGGED", "MOST_CLEAR"):
        monkeypatch.setattr(gallery, name, 2)
    monkeypatch.setattr(report, "MOST_ROWS", 3)
    lot = save(tmp_path / "lot", [*chips[0][:5], *chips[1][::-1]])
    result = api.inspect(lot, **released.arguments, report=tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text()
    assert (text.count("<figure"), text.count("are shown"), text.count("first 3 photos")) == (
        4,
        2,
        1,
    )
    scores = [part.score for part in result.parts if f'alt="{part.file}"' in text]
    assert sorted(scores)[2:] == sorted(part.score for part in result.parts)[-2:]


def test_a_report_replaces_only_an_earlier_report(released, chips, tmp_path):
    lot = save(tmp_path, chips[0][:1])
    for _ in range(2):
        result = api.inspect(lot, **released.arguments, report=lot / "a.html", csv=lot / "a.csv")
        assert result.verdict == "no-indication"
    with pytest.raises(api.InputError, match="a report is HTML"):
        api.inspect(lot, **released.arguments, report=lot / "a.PDF")
    photo = (lot / "00.png").read_bytes()
    with pytest.raises(api.InputError, match="Choose another name"):
        api.inspect(lot, **released.arguments, report=lot / "b.html", csv=lot / "00.png")
    assert (lot / "00.png").read_bytes() == photo
    assert sorted(file.name for file in lot.iterdir()) == ["00.png", "a.csv", "a.html"]
