"""What a site gains by taking part: the shared detector beside one from its own images alone."""

from pathlib import Path

import msgspec

from fededauth_agent.config import AgentConfig
from fededauth_agent.releases import Releases
from fededauth_models.alone import measure_alone
from fededauth_models.detector import Detector
from fededauth_models.folders import read_both_classes, read_folder
from fededauth_models.metrics import measure
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.errors import InputError
from fededauth_protocol.release import Metrics


class Gain(msgspec.Struct, frozen=True):
    shared: Metrics
    alone: Metrics


def measure_gain(config: AgentConfig, folder: Path) -> Gain:
    """On labelled photos that neither model was trained on. Nothing leaves the machine."""
    releases = Releases(config)
    trust, detector = releases.trust, Detector.of(*releases.find(None)[1:], config.threads)
    own, test = (
        read_folder(config.images, trust.subject),
        read_both_classes(folder, trust.subject, 1),
    )
    if seen := test.rows_in(own):
        raise InputError(
            f"{len(seen)} images in {folder}, such as {test.files[seen[0]]}, are among the site's "
            "training images. Compare on photos that were kept out of training."
        )
    shared = detector(test.pixels).scores
    return Gain(measure(test.labels, shared), measure_alone(own, test, TrainingSettings()))
