"""The authenticator's verdicts on folders, with no broker and no keys."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from fededauth_authenticator.config import ScreenConfig
from fededauth_authenticator.encoder import load_encoder
from fededauth_authenticator.screen import Finding, Screen, read_golden
from fededauth_models.folders import Skipped, entries_of, printable, read_folder
from fededauth_protocol.federation import DEFAULT_IMAGE_SIZE


class FolderFinding(Finding, frozen=True, kw_only=True):
    site: str
    images: int
    skipped: tuple[Skipped, ...]


def screen_folders(
    golden: Path, sites: Sequence[Path], config: ScreenConfig
) -> list[FolderFinding]:
    for folder in sites:
        entries_of(folder)  # Names a missing folder before the slow part.
    reference = read_golden(golden, DEFAULT_IMAGE_SIZE)
    encoder = load_encoder(config.encoder, DEFAULT_IMAGE_SIZE)
    screen = Screen(reference, encoder, config.policy)
    findings = []
    for folder in sites:
        images = read_folder(folder, DEFAULT_IMAGE_SIZE)
        findings.append(
            FolderFinding(
                **asdict(screen.judge(encoder.embed(images.pixels), images.labels)),
                site=printable(Path(os.path.normpath(folder.absolute())).name),
                images=len(images),
                skipped=images.skipped,
            )
        )
    return findings
