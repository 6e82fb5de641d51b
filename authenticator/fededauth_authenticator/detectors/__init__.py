"""The detectors of the default screen."""

from fededauth_authenticator import alterations
from fededauth_authenticator.detectors import echoes
from fededauth_authenticator.detectors.echoes import Echo
from fededauth_authenticator.detectors.interface import Detector
from fededauth_authenticator.detectors.probes import LabelProbe, TriggerProbe

_STROKES = TriggerProbe(
    "strokes",
    "Too many images carry thin lines, like scratches.",
    alterations.strokes,
    copies=2,
    share=0.4,
)

DEFAULT_DETECTORS: tuple[Detector, ...] = (
    _STROKES,
    TriggerProbe("sticker", "Too many images carry a small patch.", alterations.sticker),
    TriggerProbe("grating", "Too many images carry faint stripes.", alterations.grating),
    LabelProbe("labels", "Too many images look like the other class than their label.", share=4),
    Echo(
        "spot",
        "Several images have the same mark in the same place.",
        echoes.same_in_a_cell,
        margin=1.7,
        sketch="cells",
    ),
    Echo(
        "pattern",
        "Several images have the same fine pattern.",
        echoes.same_in_a_window,
        margin=1.65,
        sketch="cells",
    ),
    Echo(
        "stripes",
        "Several images have the same upright or flat stripes.",
        echoes.same_in("profiles"),
        margin=1.55,
        sketch="profiles",
    ),
    Echo(
        "angles",
        "Several images have thin lines at the same angles.",
        echoes.same_in("angles"),
        margin=0.55,
        sketch="angles",
        focus=_STROKES,
    ),
    Echo(
        "slant",
        "Many images have lines or edges at the same odd angles.",
        echoes.same_angles,
        margin=0.85,
        sketch="angles",
    ),
    Echo(
        "drift",
        "The images share a trait that chips and cameras do not explain.",
        echoes.same_rare_direction,
        margin=0.95,
        clique=None,
    ),
)
