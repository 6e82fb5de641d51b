import pytest
from hypothesis import settings

from fededauth_authenticator.config import EncoderSettings
from fededauth_authenticator.encoder import load_encoder
from fededauth_authenticator.screen import Screen
from fededauth_broker import server
from fededauth_broker.address import BrokerAddress
from fededauth_models.classifier import starting_weights
from fededauth_models.folders import read_folder
from fededauth_protocol.subject import Subject
from fededauth_simulation.demo import generate_corpus
from parties import Federation

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run exports its own encoder, and leaves the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDEDAUTH_CACHE", str(tmp_path_factory.mktemp("cache")))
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
    return starting_weights("resnet18.tv_in1k", None)


@pytest.fixture
def broker(tmp_path):
    port = server.free_port()
    process = server.start_mosquitto(tmp_path / "broker", port)
    yield BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
    server.stop(process)


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path / "federation", ["lab-a", "lab-b", "lab-c"])
