"""The authenticator's verdicts on folders, with no broker and no keys."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from fededauth_authenticator.findings import Dossier, SiteFinding
from fededauth_authenticator.screen import Screen
from fededauth_models.folders import printable, read_folder
from fededauth_protocol.tensors import Array


def screen_folders(screen: Screen, sites: Sequence[Path]) -> list[Dossier]:
    """As if the sites had submitted in this order: of two with one set, the first gets the tag."""
    dossiers = []
    tagged: dict[Path, tuple[str, Array]] = {}
    for folder in sites:
        name = printable(Path(os.path.normpath(folder.absolute())).name)
        images = read_folder(folder, screen.subject)
        place = folder.resolve()
        others = (other for path, other in tagged.items() if path != place)
        finding, exhibits = screen.judge(screen.encoder.embed(images.pixels), images.labels, others)
        if finding.verdict == "verified":
            tagged[place] = name, exhibits.fingerprints
        files = {row: images.files[row] for rows in finding.drivers.values() for row in rows}
        named = SiteFinding(
            **asdict(finding), site=name, images=len(images), skipped=images.skipped, files=files
        )
        dossiers.append(Dossier(named, exhibits))
    return dossiers
