import os
from pathlib import Path

import pytest
from hypothesis import settings

from browser import open_page
from fededauth_authenticator.config import EncoderSettings
from fededauth_authenticator.encoder import load_encoder
from fededauth_authenticator.screen import Screen
from fededauth_broker import mosquitto
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import (
    CoordinatorConfig,
    DefenceSettings,
    ReleaseSettings,
    RoundSettings,
)
from fededauth_coordinator.daemon import Coordinator
from fededauth_models.classifier import starting_weights
from fededauth_models.folders import read_folder
from fededauth_models.recipes import TrainingSettings
from fededauth_models.training import Trainer
from fededauth_protocol.files import write_atomically
from fededauth_protocol.messages import Recipe
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import pack, unpack
from fededauth_simulation.demo import generate_corpus
from parties import Federation
from released import Released
from scripted import ScriptedSite

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SLOWEST = (
    "simulate",
    "release",
    "install",
    "robustness",
    "cluster",
    "screen",
    "deployment",
    "privacy",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers end together.

    The second needs no screen, so that only the first has to prepare one.
    """
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """Every run exports its own encoder, and leaves the user's cache alone."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base if worker_id == "master" else base.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDEDAUTH_CACHE", str(shared_by_workers / "cache"))
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    generate_corpus(folder, {"train": 480, "golden": 400, "validation": 40, "test": 100}, seed=7)
    return folder


@pytest.fixture(scope="session")
def train(corpus):
    return read_folder(corpus / "train", Subject())


@pytest.fixture(scope="session")
def encoder(private_cache):
    return load_encoder(EncoderSettings(), 64)


@pytest.fixture(scope="session")
def screen(corpus, encoder):
    return Screen.from_folder(corpus / "golden")


@pytest.fixture(scope="session")
def pretrained():
    """At the images' own size, for a quarter of the default's arithmetic."""
    return starting_weights(TrainingSettings(input_size=64), 64)


@pytest.fixture(scope="session")
def trainer(pretrained):
    return Trainer(pretrained[0], pretrained[1])


@pytest.fixture(scope="session")
def trained(trainer, pretrained, train, private_cache):
    """Weights that have learnt from the first 256 training images. The workers share them."""
    file, weights = Path(os.environ["FEDEDAUTH_CACHE"]) / "trained", pretrained[1]
    if not file.exists():
        for rate, epochs in ((2e-3, 3), (3e-4, 1)):
            recipe = Recipe(rate, 16, epochs, 256, 0)
            delta = trainer.train(weights, train.pixels[:256], train.labels[:256], recipe)
            weights = {name: tensor + delta[name] for name, tensor in weights.items()}
        write_atomically(file, pack(weights))
    return unpack(file.read_bytes())


@pytest.fixture(scope="session")
def golden(corpus):
    return read_folder(corpus / "golden", Subject())


@pytest.fixture(scope="session")
def released(pretrained, trained, corpus, tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"), pretrained, trained, corpus)


@pytest.fixture
def broker(tmp_path):
    port = mosquitto.free_port()
    process = mosquitto.start_mosquitto(tmp_path / "broker", port)
    yield BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
    mosquitto.stop(process)


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path / "federation", ["lab-a", "lab-b", "lab-c"])


@pytest.fixture
def stage(federation, broker, corpus, pretrained):
    """Builds a coordinator, and two scripted sites."""
    federation.list_tags()

    def build(defences=False, **rounds):
        config = CoordinatorConfig(
            **federation.paths("coordinator", broker),
            validation=corpus / "validation",
            rounds=RoundSettings(**{"count": 1000, "cohort": 2} | rounds),
            training=TrainingSettings(input_size=32),
            defences=DefenceSettings(enabled=defences),
            release=ReleaseSettings(views=1, min_accuracy=0, rest_hours=0),
        )
        sites = [ScriptedSite(federation, n, broker, pretrained[1]) for n in ("lab-a", "lab-b")]
        return Coordinator(config), *sites

    return build
