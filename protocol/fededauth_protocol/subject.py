"""What a federation's detector looks at, and what it tells apart."""

import re
import unicodedata
from typing import Annotated

from msgspec import Meta

from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings

ImageSize = Annotated[int, Meta(ge=32, le=512)]

DEFAULT_IMAGE_SIZE = 64
DEFAULT_CLASSES = ("authentic", "counterfeit")

_SYNONYMS = {
    "authentic": ("genuine", "real", "original"),
    "counterfeit": ("counterfeits", "fake", "fakes"),
}
_FOLDER_NAME = re.compile(r'\w(?:[^/\\:*?"<>|$]{0,38}[^/\\:*?"<>|$. ])?')


class Subject(Settings, frozen=True):
    image_size: ImageSize = DEFAULT_IMAGE_SIZE
    classes: tuple[str, str] = DEFAULT_CLASSES
    """The sound class, then the one to detect. A label is an index into this."""

    def __post_init__(self) -> None:
        for name in self.classes:
            if not (name.isprintable() and _FOLDER_NAME.fullmatch(name)):
                raise InputError(
                    f"{name!r} cannot name a class: it names a folder too. Give 1 to 40 "
                    'characters, the first a letter or digit, with none of / \\ : * ? " < > | $.'
                )
        if len(set(map(_folded, self.classes))) < 2:
            raise InputError("The two classes need different names.")

    def label_of(self, folder_name: str) -> int | None:
        """In any letter case. A class's own name goes before the other's synonyms."""
        own = {_folded(name): label for label, name in enumerate(self.classes)}
        synonyms = {word: label for name, label in own.items() for word in _SYNONYMS.get(name, ())}
        return (synonyms | own).get(_folded(folder_name))


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name.strip().casefold())
