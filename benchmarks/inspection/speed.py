"""`inspect` beside a plain torch and Pillow loop, its first result, and its memory."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from PIL import Image

import fededauth
from benches import GROUNDS, on_bench


@torch.inference_mode()
def plain_loop(folder: Path, input_size: int, batch: int) -> None:
    """One view of each whole photo: no crop, gate, digest or signature. Weights do not matter."""
    model, files = timm.create_model("resnet18", num_classes=2).eval(), sorted(folder.rglob("*.*"))
    for start in range(0, len(files), batch):
        images = [
            Image.open(file).convert("RGB").resize((input_size, input_size))
            for file in files[start : start + batch]
        ]
        model(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255).softmax(1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(run: Path, lot: Path, *options: object) -> tuple[float, float, float]:
    """Seconds to the first line and to the end, and peak memory in MB."""
    words = ["inspect", lot, "--model", run / "release", "--trust", run / "trust.json", *options]
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as out:
        process, first = psutil.Popen([sys.executable, "-m", "fededauth", *words], stdout=out), 0.0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            if not first and os.fstat(out.fileno()).st_size:
                first = time.perf_counter() - start
            time.sleep(0.05 if first else 0.01)
    assert process.returncode == 0
    return first or time.perf_counter() - start, time.perf_counter() - start, peak / 1e6


def compare(run: Path, name: str, lot: Path, input_size: int) -> None:
    count, release = (
        len([*lot.rglob("*.*")]),
        {"model": run / "release", "trust": run / "trust.json"},
    )
    plain, batched = (seconds(lambda n=n: plain_loop(lot, input_size, n)) for n in (1, 32))
    api = seconds(lambda: fededauth.inspect(lot, **release))
    first, whole, _ = command(run, lot, "--json")
    rates = (f"{count / one:.1f} ({plain / one:.1f}x)" for one in (plain, batched, api, whole))
    print(f"| {count} {name} |", " | ".join(rates), f"| {first:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of 64 px files, at any depth.")
    parser.add_argument("run", type=Path)
    parser.add_argument("--input-size", type=int, default=128, help="The run's.")
    parser.add_argument("--memory", type=int, nargs="+", help="Only this, for lots of these sizes.")
    options = parser.parse_args()
    files, random = sorted(options.photos.rglob("*.png")), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        lot = Path(scratch) / "lot"
        lot.mkdir()
        for count in sorted(options.memory or []):
            for number in range(len([*lot.iterdir()]), count):
                (lot / f"{number}.png").symlink_to(files[number % len(files)].absolute())
            outputs = ("--report", Path(scratch) / "a.html", "--csv", Path(scratch) / "a.csv")
            first, whole, peak = command(options.run, lot, "--json", *outputs)
            print(f"| {count} | {first:.2f} s | {whole:.0f} s | {peak:.0f} MB |", flush=True)
        if options.memory:
            return
        print("Images a second: plain loop; in batches of 32; API; command. Then the first result")
        compare(options.run, "of 64 px", options.photos, options.input_size)
        for number, ground in enumerate(GROUNDS):
            chip = np.asarray(Image.open(random.choice(files)))
            on_bench(chip, ground, random, (4000, 3000), 20).save(lot / f"{number}.jpg", quality=92)
        for number in range(len(GROUNDS), 100):
            (lot / f"{number}.jpg").symlink_to(lot / f"{number % len(GROUNDS)}.jpg")
        compare(options.run, "JPEGs of 12 megapixels", lot, options.input_size)


if __name__ == "__main__":
    main()
