"""What a curious authenticator can recover from embeddings.

It trains inverters on its golden set, then improves the best guess by gradient descent through the
encoder. The contact sheet in the work folder shows corpus images, so must not be published.
"""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fededauth_authenticator.config import EncoderSettings
from fededauth_models.embedding import SKETCH_WIDTH, SKETCHES
from fededauth_models.vit import TimmEncoder
from fededauth_protocol.tensors import Array
from setting import Setting

SECRET, SEARCHED, SHOWN = 600, 24, 12


def augmented(images: Array, random: np.random.Generator) -> Array:
    """The eight turns and mirrors, and four copies shifted and changed in brightness."""
    turns = [np.rot90(side, k, (1, 2)) for side in (images, images[:, :, ::-1]) for k in range(4)]
    for _ in range(4):
        gain = random.uniform(0.7, 1.3, (len(images), 1, 1, 1))
        shifted = np.roll(images, random.integers(-4, 5, 2), (1, 2))
        turns.append((shifted * gain).clip(0, 255).astype(np.uint8))
    return np.concatenate(turns)


class Decoder(nn.Module):
    """A dense path from the whole embedding, joined by the cells in their own places."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(width, 256), nn.GELU(), nn.Linear(256, 16 * 64)
        )
        self.paint = nn.Sequential(
            *(nn.Conv2d(16 + SKETCHES["cells"][1], 96, 3, padding=1), nn.GELU()),
            *(nn.Conv2d(96, 96, 3, padding=1), nn.GELU()),
            *(nn.Conv2d(96, 192, 1), nn.PixelShuffle(8)),
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        cells = embeddings[:, -SKETCH_WIDTH:][:, : np.prod(SKETCHES["cells"])]
        cells = cells.unflatten(1, (8, 8, -1)).permute(0, 3, 1, 2)
        maps = torch.cat([self.dense(embeddings).view(-1, 16, 8, 8), cells], 1)
        return self.paint(maps).permute(0, 2, 3, 1)


def by_network(known: Tensor, pixels: Tensor, unknown: Tensor, epochs: int = 14) -> Tensor:
    decoder, batches = Decoder(known.shape[1]), len(known) // 64
    optimiser = torch.optim.AdamW(decoder.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(known)).tensor_split(batches):
            optimiser.zero_grad()
            (decoder(known[rows]) - pixels[rows]).square().mean().backward()
            optimiser.step()
            schedule.step()
    return decoder.eval()(unknown).detach()


def by_ridge(known: Tensor, pixels: Tensor, unknown: Tensor, ridge: float) -> Tensor:
    gram = known.T @ known + ridge * len(known) * torch.eye(known.shape[1])
    guess = torch.linalg.solve(gram, unknown.T).T @ (known.T @ pixels.flatten(1))
    return guess.view(-1, *pixels.shape[1:])


def by_search(start: Tensor, target: Tensor, spread: Tensor, steps: int = 200) -> Tensor:
    """Change the pixels until their embedding is the one that was sent, keeping them smooth."""
    encoder = torch_encoder()
    grey = torch.zeros(*start.shape[:3], 1, requires_grad=True)
    optimiser = torch.optim.Adam([grey], 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        mismatch = ((encoder(255 * (start + grey)) - target) / spread).square().mean()
        roughness = grey.diff(dim=1).abs().mean() + grey.diff(dim=2).abs().mean()
        (mismatch + 3 * roughness + 10 * grey.square().mean()).backward()
        optimiser.step()
        schedule.step()
    return (start + grey).detach()


def torch_encoder() -> TimmEncoder:
    settings = EncoderSettings()
    encoder = TimmEncoder(settings.name, None, 64, settings.input_size, settings.blocks)
    return encoder.requires_grad_(False)


def main() -> None:
    setting = Setting(__doc__)
    torch.set_num_threads(1)
    torch.manual_seed(setting.seeds[0])
    random = np.random.default_rng(setting.seeds[0])
    train = augmented(setting.golden.pixels, random)
    secret = random.permutation(setting.corpus.images.pixels)[:SECRET]
    own, sent = (torch.from_numpy(setting.encoder.embed(images)) for images in (train, secret))
    known, unknown = ((embeddings - own.mean(0)) / own.std(0) for embeddings in (own, sent))
    pixels, truth = torch.from_numpy(train) / 255, torch.from_numpy(secret) / 255
    mean = pixels.mean(0)
    thumbnails = [Image.fromarray(image).reduce(16).resize((64, 64)) for image in secret]
    guesses = {
        "mean image": mean.expand_as(truth),
        "4x4 thumbnail": torch.from_numpy(np.array(thumbnails)) / 255,
        **{
            f"ridge {r}": mean + by_ridge(known, pixels - mean, unknown, r)
            for r in (0.01, 0.1, 0.5)
        },
        "network": mean + by_network(known, pixels - mean, unknown),
    }
    guesses["search"] = by_search(guesses["network"][:SEARCHED], sent[:SEARCHED], own.std(0))
    print(f"| Guess | MSE | On the first {SEARCHED} | Without mean colour |\n|---|---|---|---|")
    for name, guess in guesses.items():
        error = guess.clip(0, 1) - truth[: len(guess)]
        figures = (error, error[:SEARCHED], error - error.mean((1, 2), keepdim=True))
        print(f"| {name} |", " | ".join(f"{one.square().mean():.4f}" for one in figures), "|")
    rows = [truth, *(guesses[name] for name in ("4x4 thumbnail", "network", "search"))]
    sheet = np.vstack([np.hstack(row[:SHOWN].clip(0, 1).numpy()) for row in rows])
    picture = Image.fromarray((255 * sheet).astype(np.uint8))
    picture.resize((2 * picture.width, 2 * picture.height)).save(setting.work / "leakage.png")


if __name__ == "__main__":
    main()
