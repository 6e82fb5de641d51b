"""Everything that is learnt from the golden set. It takes most of a minute, so it is cached."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import special, stats

from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.detectors.interface import Detector
from fededauth_authenticator.encoder import Encoder
from fededauth_authenticator.rehearsal import Rehearsal
from fededauth_authenticator.space import Space
from fededauth_models import optics
from fededauth_models.folders import ImageSet, read_folder
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.names import digest_of
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import Array, Tensors, pack, unpack

log = logging.getLogger(__name__)

MIN_PER_CLASS = 30
MIN_GOLDEN_IMAGES = 200
"""With 100, real labs are flagged at several times the rate, whatever that is set to."""
MAX_GOLDEN_IMAGES = 4000
"""Of a larger golden set, this many are used."""

_SUSPECT, _SUSPECT_SPREADS = 0.95, 4.0


def read_golden(folder: Path, subject: Subject, false_flag_rate: float) -> ImageSet:
    """Its distinct images, without the counterfeit class if that is too small to learn from."""
    golden = read_folder(folder, subject)
    # The set is ordered by a hash of the pixels: copies are neighbours, and any part is a sample.
    is_new = np.r_[True, (golden.pixels[1:] != golden.pixels[:-1]).any((1, 2, 3))][: len(golden)]
    if not is_new.all():
        log.warning("Left out %d repeated images of the golden set", (~is_new).sum())
    golden = golden.subset(np.flatnonzero(is_new)[:MAX_GOLDEN_IMAGES])
    authentic, counterfeit = np.bincount(golden.labels, minlength=2)
    if 0 < counterfeit < MIN_PER_CLASS:
        log.warning(
            "Left out the golden set's %d counterfeits: %d are needed", counterfeit, MIN_PER_CLASS
        )
        golden = golden.subset(np.flatnonzero(golden.labels == 0))
    needed = golden_size_needed(false_flag_rate)
    if len(golden) < needed:
        raise InputError(
            f"The golden set {folder} has {len(golden)} usable images. A false-flag rate of "
            f"{false_flag_rate:g} needs at least {needed}."
        )
    if authentic < MIN_PER_CLASS:
        raise InputError(
            f"The golden set {folder} has {authentic} {subject.classes[0]} images, and needs "
            f"{MIN_PER_CLASS}."
        )
    return golden


def golden_size_needed(false_flag_rate: float) -> int:
    """Two images' worth of the tail, at least. With fewer, the cut-off is a guess."""
    return max(MIN_GOLDEN_IMAGES, math.ceil(2 / false_flag_rate))


class Reference:
    def __init__(
        self,
        golden: ImageSet,
        encoder: Encoder,
        detectors: Sequence[Detector],
        cache: Path | None,
        seed: int = 0,
    ) -> None:
        if len({detector.name for detector in detectors}) < len(detectors):
            raise InputError("Each detector needs a name of its own.")
        self.golden, self._encoder, self._seed = golden, encoder, seed
        self.golden_digest = golden.digest()
        key = digest_of(f"{self.golden_digest} {encoder.digest} {seed} {code_digest()}".encode())
        self._folder = cache and cache / "references" / key.removeprefix("sha256:")
        arrays = self._cached("space", self._space_arrays)
        self.embeddings = arrays.pop("embeddings")
        self.space = Space(**arrays)
        self.prepared = [(detector, self._prepare(detector)) for detector in detectors]
        vars(self).pop("_rehearsal", None)

    def suspect_images(self) -> dict[str, str]:
        """Golden files that a probe, trained without them, would count against a site."""
        return {
            self.golden.files[row]: detector.name
            for detector, prepared in self.prepared
            if "golden" in prepared
            for row in np.flatnonzero(_stands_out(prepared["golden"]))
        }

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        log.info("Preparing the screen from %d golden images, once", len(self.golden))
        return Rehearsal(self.golden, self._encoder, self._seed)

    def _space_arrays(self) -> Tensors:
        arrays = {field.name: getattr(self._rehearsal.space, field.name) for field in fields(Space)}
        return arrays | {"embeddings": self._rehearsal.golden_embeddings}

    def _prepare(self, detector: Detector) -> Tensors:
        """Only our own are cached: nothing would tell us when a user's code has changed."""
        if detector in DEFAULT_DETECTORS:
            return self._cached(detector.name, lambda: detector.prepare(self._rehearsal))
        return detector.prepare(self._rehearsal)

    def _cached(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if self._folder is None:
            return compute()
        path = self._folder / f"{name}.safetensors"
        try:
            return unpack(path.read_bytes())
        except FileNotFoundError, PeerError:
            data = pack(compute())
            write_atomically(path, data, private=True)
            return unpack(data)


def _stands_out(evidence: Array) -> Array:
    """Also by median and MAD, since tainted images widen the spread that evidence is scaled by."""
    scores = special.logit(evidence.clip(1e-12, 1 - 1e-12))
    limit = np.median(scores) + _SUSPECT_SPREADS * stats.median_abs_deviation(
        scores, scale="normal"
    )
    return np.asarray((evidence > _SUSPECT) | (scores > limit))


def code_digest() -> str:
    """A change to any constant or formula of the screen makes the cache stale."""
    package = Path(__file__).parent
    files = ["alterations.py", "rehearsal.py", "space.py"]
    sources = [*(package / file for file in files), *sorted(package.glob("detectors/*.py"))]
    sources.append(Path(optics.__file__))
    return digest_of(b"".join(source.read_bytes() for source in sources))
