"""Get the configured encoder as ONNX. An export is slow, so it is kept in the user's cache."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs

from fededauth_authenticator.config import EncoderSettings
from fededauth_models.foreign import with_preprocessing
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.names import Digest, digest_of
from fededauth_protocol.release import MAX_MODEL_BYTES
from fededauth_protocol.state import BlobStore

log = logging.getLogger(__name__)

_NARROWEST = 32
_EXPORT_VERSION = 1
"""Raise it when the same settings come to mean another graph."""


@dataclass(frozen=True)
class Encoder:
    onnx: bytes
    digest: Digest
    embed: OnnxModel
    sketched: bool
    """Whether it has the extra columns that `fededauth_models.embedding` lists."""


def cache_folder() -> Path:
    return Path(os.environ.get("FEDEDAUTH_CACHE") or platformdirs.user_cache_dir("fededauth"))


def load_encoder(settings: EncoderSettings, image_size: int, folder: Path | None = None) -> Encoder:
    """Agents pin the encoder's digest, and a later export may differ in its bytes. So a daemon
    passes its own `folder`, where the first export stays whatever happens to the cache.
    """
    try:
        if settings.onnx:
            data = _read_foreign(settings, settings.onnx, image_size)
        else:
            data = _exported(settings, image_size, [*filter(None, [folder]), cache_folder()])
        model = OnnxModel(data, image_size)
        if model.width < _NARROWEST:
            raise PeerError(f"it gives {model.width} numbers an image, and {_NARROWEST} are needed")
        return Encoder(data, digest_of(data), model, sketched=settings.onnx is None)
    except PeerError as error:
        raise InputError(
            f"{settings.onnx or settings.name} cannot be the encoder: {error}."
        ) from error


def _read_foreign(settings: EncoderSettings, path: Path, image_size: int) -> bytes:
    if not path.is_file():
        raise InputError(f"The encoder file {path} does not exist.")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise PeerError(f"it is larger than {MAX_MODEL_BYTES >> 20} MiB")
    return with_preprocessing(
        path.read_bytes(), image_size, settings.input_size, settings.mean, settings.std
    )


def _exported(settings: EncoderSettings, image_size: int, folders: list[Path]) -> bytes:
    if not folders:
        from fededauth_models.vit import TimmEncoder

        log.info("Exporting %s to ONNX, once", settings.name)
        module = TimmEncoder(
            settings.name, settings.weights, image_size, settings.input_size, settings.blocks
        )
        return module.to_onnx()
    weights = settings.weights or os.environ.get("FEDEDAUTH_WEIGHTS")
    key = (_EXPORT_VERSION, settings.name, settings.blocks, settings.input_size, image_size)
    store = BlobStore(folders[0] / "encoders")
    # The daemon's copy is not keyed by where the weights lay, so that moving them changes nothing.
    origin = str(weights) if len(folders) == 1 else None
    pointer = store.path(digest_of(msgspec.json.encode((key, origin)))).with_suffix(".digest")
    data = store.find(pointer.read_text()) if pointer.exists() else None
    if data is None:
        data = _exported(settings, image_size, folders[1:])
        write_atomically(pointer, store.put(data).encode())
    return data
