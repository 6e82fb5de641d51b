"""One exception per way to fail. Each carries the exit code that the command line gives it."""

import errno
import sqlite3
from importlib.util import find_spec


class FedEDAuthError(Exception):
    """The job could not be done. The message says why and what to do next."""

    exit_code = 1


class InputError(FedEDAuthError):
    """The user's file, folder, option or config is wrong."""

    exit_code = 2


class SetupError(FedEDAuthError):
    """This machine lacks a package, a program or pretrained weights."""

    exit_code = 3


class ValidationFailedError(FedEDAuthError):
    """Training is over, but the model is not fit to release."""

    exit_code = 4


class AuditError(FedEDAuthError):
    """An audit log was changed, or shows that a rule was broken."""

    exit_code = 5


class PeerError(FedEDAuthError):
    """Another party, or the broker, sent something that must not be used."""


def is_storage_fault(error: BaseException) -> bool:
    """This machine's own trouble, for which no peer may be blamed."""
    local = isinstance(error, OSError | sqlite3.DatabaseError)
    return local and not isinstance(error, TimeoutError | sqlite3.IntegrityError)


def explain(error: Exception) -> str:
    code = getattr(error, "sqlite_errorname", None) or getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL", *_SQLITE_WRITES):
        return (
            f"The disk is full, or cannot be written ({error}). Nothing that was finished is "
            "lost. Free some space, and run the same command again."
        )
    return str(error) or repr(error)


_SQLITE_WRITES = ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_TRUNCATE")
_MODULES_OF_EXTRA = {
    "train": ("torch", "timm", "sklearn"),
    "coordinator": ("torch", "timm", "sklearn"),
    "authenticator": ("torch", "timm", "onnxscript", "sklearn", "matplotlib"),
    "all": ("torch", "timm", "onnxscript", "sklearn", "matplotlib", "amqtt"),
    "ray": ("ray",),
}


def require_extra(extra: str, purpose: str) -> None:
    """Stop with the install command, before an import would stop with a traceback."""
    missing = [module for module in _MODULES_OF_EXTRA[extra] if find_spec(module) is None]
    if missing:
        raise SetupError(
            f"{purpose} needs {', '.join(missing)}. Install the '{extra}' extra from where you "
            f'installed FedEDAuth; in a checkout: pip install ".[{extra}]"'
        )
