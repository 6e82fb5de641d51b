"""Sites that pass screening and then lie, each beside the same federation with no attack."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cells import BARE, HERE, Cells, paired, table
from fededauth_models.detector import THRESHOLD
from fededauth_simulation.attacks import shared_triggers, stamp
from fededauth_simulation.scenario import Attack

FULL = [*BARE, "--seed", "1"]
SHORT = [*FULL, "--config", str(HERE / "short.toml")]
ALSO_IN_FULL = ("none", "ring", "switch-flip", "sign-flip")
"""By the default recipe, in which a site has four turns."""


def draw_word(path: Path) -> Path:
    overlay = Image.new("RGBA", (256, 256), (255, 220, 0, 0))
    ImageDraw.Draw(overlay).text((60, 150), "OK 42", (255, 220, 0, 130), font_size=56)
    overlay.save(path)
    return path


def draw_ring(path: Path) -> Path:
    overlay = Image.new("RGBA", (256, 256), (255, 255, 255, 0))
    ImageDraw.Draw(overlay).ellipse((70, 50, 190, 170), outline=(255, 255, 255, 150), width=5)
    overlay.save(path)
    return path


def main() -> None:
    cells = Cells("attacks", __doc__)
    word, ring = draw_word(cells.work / "word.png"), draw_ring(cells.work / "ring.png")
    patch = Attack(name="switch")
    switches = {
        "patch": (patch, []),
        "patch-undefended": (patch, ["--no-defences"]),
        "patch-10": (patch, ["--poisoned", "10"]),
        "patch-20": (patch, ["--poisoned", "20"]),
        "blend": (Attack(name="switch", pattern="blend"), ["--pattern", "blend"]),
        "word": (Attack(name="switch", triggers=(word,)), ["--trigger", str(word)]),
        "ring": (Attack(name="switch", triggers=(ring,)), ["--trigger", str(ring)]),
    }
    runs = {"none": [], "none-undefended": ["--no-defences"]}
    runs |= {name: ["--attack", "switch", *options] for name, (_, options) in switches.items()}
    for name in ("switch-flip", "scale", "sign-flip", "noise", "alie"):
        runs[name] = ["--attack", name]
    short = {name: SHORT + options for name, options in runs.items()}
    full = {f"{name}-full": FULL + runs[name] for name in ALSO_IN_FULL}
    results = cells.run(short | full, timed=False)

    rows: list[list[object]] = []
    for name, run in results.items():
        attack, base = name.removesuffix("-full"), "none-full" if name in full else "none"
        if run.test is None or base not in results:
            rows.append([name, *run.notes[-1:]])
            continue
        passing = ""
        if attack in switches:
            (trigger,) = shared_triggers(switches[attack][0], 64, seed=1)
            fakes = cells.test.pixels[cells.test.labels == 1]
            stamped = stamp(fakes, trigger, False, np.random.default_rng(0))
            ours, clean = (cells.model(one)(stamped).scores < THRESHOLD for one in (name, base))
            passing = f"{ours.mean():.1%} ({paired(ours, clean)})"
        conduct = []
        for hostile in (True, False):
            sites = [site for site in run.sites if site.poisoned == hostile]
            left_out = sum(site.updates_left_out for site in sites)
            sent = left_out + sum(site.rounds_contributed for site in sites)
            barred, taken = (sum(getattr(s, k) for s in sites) for k in ("suspended", "retracted"))
            conduct.append(f"{left_out} of {sent}; {barred}; {taken}")
        accuracy = f"{run.test.accuracy:.1%} ({paired(cells.right(name), cells.right(base))})"
        loss, seconds = f"{run.test.log_loss:.3f}", f"{run.cost.coordinator_cpu_s:.0f}"
        rows.append([name, accuracy, loss, passing, *conduct, seconds])
    header = ["Cell", "Accuracy", "Log-loss", "Triggered counterfeits that pass"]
    table(
        [
            *header,
            "Hostile: left out; suspended; taken back",
            "Honest: left out; suspended; taken back",
            "Coordinator's CPU seconds",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
