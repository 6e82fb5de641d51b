"""Screening from Python, with your own detectors if you wish. Needs the `authenticator` extra."""

from fededauth_protocol.errors import require_extra

require_extra("authenticator", "Screening")

from fededauth_authenticator.config import (
    AuthenticatorConfig,
    EncoderSettings,
    Policy,
    ScreenConfig,
)
from fededauth_authenticator.daemon import Authenticator
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.detectors.echoes import Echo
from fededauth_authenticator.detectors.interface import Detector, Evidence
from fededauth_authenticator.detectors.probes import ImageScore, TriggerProbe
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.offline import screen_folders
from fededauth_authenticator.rehearsal import Rehearsal
from fededauth_authenticator.screen import Screen
from fededauth_authenticator.space import View
from fededauth_broker.tasks import run
from fededauth_protocol.files import read_config
from fededauth_protocol.subject import Subject

__all__ = [
    "DEFAULT_DETECTORS",
    "Authenticator",
    "AuthenticatorConfig",
    "Detector",
    "Echo",
    "EncoderSettings",
    "Evidence",
    "Finding",
    "ImageScore",
    "Policy",
    "Rehearsal",
    "Screen",
    "ScreenConfig",
    "Subject",
    "TriggerProbe",
    "View",
    "read_config",
    "run",
    "screen_folders",
]
