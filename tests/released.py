"""A real, signed release of a small model."""

from msgspec.structs import replace

from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import CoordinatorConfig, DefenceSettings, ReleaseSettings
from fededauth_coordinator.releases import make_release
from fededauth_coordinator.validation import Validation
from fededauth_models.detector import Detector
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import write_release
from fededauth_protocol.signed import Signed, sign
from fededauth_protocol.subject import Subject
from parties import Federation


class Released:
    def __init__(self, folder, pretrained, weights, corpus):
        self.federation = Federation(folder, ["lab-a"])
        self._pretrained, self._corpus = pretrained, corpus
        self.record, self.model = self.make(weights, images="golden")
        self.detector = Detector.of(self.record, self.model)
        self.folder, self.trust = folder / "release", folder / "lab-a/trust.json"
        write_release(self.folder, self.signed(self.model), self.model)
        self.options = ("--model", self.folder, "--trust", self.trust)
        self.arguments = {"model": self.folder, "trust": self.trust}

    def make(self, weights, last_good=None, images="test", **settings):
        config = CoordinatorConfig(
            **self.federation.paths("coordinator", BrokerAddress(url="mqtt://127.0.0.1")),
            validation=self._corpus / images,
            defences=DefenceSettings(unlearning_cycles=0),
            release=ReleaseSettings(**settings),
        )
        validation, trust = Validation(config.validation, Subject()), self.federation.trust
        head = Signed("", b"")
        return make_release(
            config, trust, validation, *self._pretrained, weights, 5, head, last_good
        )

    def signed(self, model, **changes):
        record = replace(self.record, model=digest_of(model), **changes)
        return sign(self.federation.keys["coordinator"], record)
