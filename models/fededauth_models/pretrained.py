"""Pretrained timm models, from the model hub or a local folder. Never random weights."""

import logging
import os
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub

from fededauth_protocol.errors import InputError, SetupError

WEIGHTS_FILE = "model.safetensors"
_LONGEST_WAIT = 86400
"""Users of a mirror set the hub's timeouts to years, which overflows in its HTTP library."""


def load_pretrained(name: str, folder: Path | None, **options: Any) -> torch.nn.Module:
    """With a folder, or `FEDEDAUTH_WEIGHTS`, the weights are <folder>/<name>/model.safetensors."""
    name = name.removeprefix("timm/")
    if ":" in name or not timm.is_model(name):
        raise InputError(f"{name!r} is not a model that timm knows.")
    if folder is None and (from_environment := os.environ.get("FEDEDAUTH_WEIGHTS")):
        folder = Path(from_environment)
    source = "the model hub"
    if folder is not None:
        source = str(folder / name / WEIGHTS_FILE)
        options["pretrained_cfg_overlay"] = {"file": source, "custom_load": False}
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    hub.HF_HUB_DOWNLOAD_TIMEOUT = min(hub.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_WAIT)
    logging.getLogger("timm").setLevel(logging.CRITICAL)
    try:
        model: torch.nn.Module = timm.create_model(name, pretrained=True, **options)
    except TypeError:
        raise
    except Exception as error:  # From the hub's client, its HTTP library, safetensors or torch.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"Cannot load the pretrained weights of {name} from {source}: {cause}\n"
            f"Download {WEIGHTS_FILE} from https://huggingface.co/timm/{name} into "
            f"FOLDER/{name}/, and set FEDEDAUTH_WEIGHTS=FOLDER."
        ) from error
    return model.eval()
