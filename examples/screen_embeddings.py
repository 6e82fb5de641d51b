"""Screen sites by embeddings from a pipeline of your own.

    python examples/screen_embeddings.py GOLDEN_FOLDER SITE_FOLDER...

This one pools the second layer of a ResNet. Any will do, if it is the same for all.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import fededauth


@torch.no_grad()
def embed(model: torch.nn.Module, folder: Path) -> tuple[np.ndarray, list[int]]:
    files = sorted(folder.glob("*/*.png"))
    pixels = np.stack([Image.open(file).convert("RGB").resize((64, 64)) for file in files])
    batches = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).split(64)
    embeddings = torch.cat([model(batch)[0].mean((2, 3)) for batch in batches])
    return embeddings.numpy(), [int(file.parent.name == "counterfeit") for file in files]


def main(golden: Path, *sites: Path) -> None:
    model = timm.create_model("resnet18.tv_in1k", True, features_only=True, out_indices=[2]).eval()
    embedded = {site.name: embed(model, site) for site in sites}
    for finding in fededauth.screen_embeddings(embed(model, golden), embedded):
        print(f"{finding.site}: {finding.verdict}", *finding.reasons, sep="\n  ")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
