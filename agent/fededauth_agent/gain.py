"""What a site gains by taking part: the shared detector beside one from its own images alone."""

from pathlib import Path

import msgspec
import numpy as np

from fededauth_agent.config import AgentConfig
from fededauth_agent.ledger import latest_release
from fededauth_models.alone import measure_alone
from fededauth_models.folders import read_both_classes, read_folder
from fededauth_models.metrics import measure
from fededauth_models.recipes import TrainingSettings
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import InputError
from fededauth_protocol.party import Party
from fededauth_protocol.release import Metrics, verify_release
from fededauth_protocol.state import BlobStore


class Gain(msgspec.Struct, frozen=True):
    shared: Metrics
    alone: Metrics


def measure_gain(config: AgentConfig, folder: Path) -> Gain:
    """On labelled photos that neither model was trained on. Nothing leaves the machine."""
    trust = Party(config.state, "site").trust
    if (record := latest_release(config.state)) is None:
        raise InputError(f"{config.state} holds no release yet. Run the agent until it has one.")
    model = BlobStore(config.cache_folder).get(verify_release(record, trust).model)
    own, test = (
        read_folder(config.images, trust.subject),
        read_both_classes(folder, trust.subject, 1),
    )
    trained_on = {image.tobytes() for image in own.pixels}
    if seen := np.flatnonzero([image.tobytes() in trained_on for image in test.pixels]).tolist():
        raise InputError(
            f"{len(seen)} images in {folder}, such as {test.files[seen[0]]}, are among the site's "
            "training images. Compare on photos that were kept out of training."
        )
    shared = OnnxModel(model, trust.image_size, config.threads)(test.pixels)[:, 1]
    return Gain(measure(test.labels, shared), measure_alone(own, test, TrainingSettings()))
