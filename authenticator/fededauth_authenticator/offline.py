"""The authenticator's verdicts on folders, with no broker and no keys."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from fededauth_authenticator.config import ScreenConfig
from fededauth_authenticator.findings import Dossier, SiteFinding
from fededauth_authenticator.screen import Screen
from fededauth_models.folders import read_folder
from fededauth_models.labelling import label_files
from fededauth_models.listing import name_of
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import Array


def screen_offline(
    golden: Path, sites: Sequence[Path], config: ScreenConfig, subject: Subject
) -> tuple[list[Dossier], dict[str, str]]:
    """Also the golden images that deserve a second look."""
    for folder in sites:
        label_files(folder, subject).require_sound()  # Names a wrong folder before the slow part.
    screen = Screen.from_folder(golden, config, subject=subject)
    return screen_folders(screen, sites), screen.reference.suspect_images()


def screen_folders(screen: Screen, sites: Sequence[Path]) -> list[Dossier]:
    """As if the sites had submitted in this order: of two with one set, the first gets the tag."""
    dossiers = []
    tagged: dict[Path, tuple[str, Array]] = {}
    for folder in sites:
        name = name_of(folder)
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
