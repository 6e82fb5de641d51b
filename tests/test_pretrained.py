import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import close_session, constants, hf_hub_download

from fededauth_models.classifier import starting_weights
from fededauth_models.pretrained import load_pretrained
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.errors import InputError, SetupError

NAME = "resnet18.tv_in1k"


def test_a_local_folder_gives_the_same_weights_as_the_hub(tmp_path, pretrained):
    (tmp_path / NAME).mkdir()
    shutil.copy(hf_hub_download(f"timm/{NAME}", "model.safetensors"), tmp_path / NAME)
    _, weights = starting_weights(TrainingSettings(model=NAME, weights=tmp_path), 64)
    assert all(np.array_equal(weights[name], pretrained[1][name]) for name in weights)


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_missing_or_damaged_weights_are_an_error(tmp_path, content):
    if content:
        (tmp_path / NAME).mkdir()
        (tmp_path / NAME / "model.safetensors").write_bytes(content)
    with pytest.raises(SetupError, match=f"{NAME}/model.safetensors"):
        load_pretrained(NAME, tmp_path)


def test_no_hub_is_an_error_and_never_random_weights(tmp_path):
    code = f"from fededauth_models.pretrained import *; load_pretrained('{NAME}', None)"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | offline, capture_output=True, text=True
    )
    assert f"SetupError: Cannot load the pretrained weights of {NAME}" in result.stderr


def test_a_timeout_of_years_does_not_stop_a_download(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    close_session()  # Only a new connection overflows.
    assert load_pretrained(NAME, None).num_classes == 1000


def test_an_unknown_name_is_named():
    with pytest.raises(InputError, match="vit_nonesuch"):
        load_pretrained("vit_nonesuch", None)
