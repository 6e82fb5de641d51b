"""One exception per way to fail. Each carries the exit code that the command line gives it."""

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


class PeerError(FedEDAuthError):
    """Another party, or the broker, sent something that must not be used."""


_MODULES_OF_EXTRA = {
    "train": ("torch", "timm", "sklearn"),
    "coordinator": ("torch", "timm", "onnxscript", "sklearn"),
    "authenticator": ("torch", "timm", "onnxscript", "sklearn", "jinja2", "matplotlib"),
    "all": ("torch", "timm", "onnxscript", "sklearn", "jinja2", "matplotlib", "amqtt", "tomli_w"),
}


def require_extra(extra: str, purpose: str) -> None:
    """Stop with the install command, before an import would stop with a traceback."""
    missing = [module for module in _MODULES_OF_EXTRA[extra] if find_spec(module) is None]
    if missing:
        raise SetupError(
            f"{purpose} needs {', '.join(missing)}. Install the '{extra}' extra from where you "
            f'installed FedEDAuth; in a checkout: pip install ".[{extra}]"'
        )
