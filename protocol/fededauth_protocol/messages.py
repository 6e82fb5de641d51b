"""Everything that parties say to each other. `docs/protocol.md` shows the order."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fededauth_protocol.names import Digest, Name
from fededauth_protocol.signed import Signed

CHUNK_BYTES = 120 * 1024
WINDOW = 32
"""How many chunks a receiver may have asked for and not yet got, over all its senders."""

STATUS_FILE = "status.json"

MAX_SITE_IMAGES = 100_000
MAX_INPUT_SIZE = 512

JOIN_INTERVAL = 10.0
"""Seconds between the joins by which an agent shows that it is still there."""

Id = Annotated[bytes, Meta(min_length=16, max_length=16)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Precision = Literal["int8", "float32"]
Reason = Annotated[str, Meta(max_length=500)]


class Blob(msgspec.Struct, frozen=True):
    """An offer of bytes to pull. It holds their key, so it only travels in a sealed message."""

    id: Id
    size: Index
    digest: Digest
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Recipe(msgspec.Struct, frozen=True):
    """How a site trains in one round."""

    learning_rate: Annotated[float, Meta(gt=0, le=1)]
    batch_size: Annotated[int, Meta(ge=2, le=1024)]
    epochs: Annotated[int, Meta(ge=1, le=100)]
    max_images: Annotated[int, Meta(ge=2, le=MAX_SITE_IMAGES)]
    seed: Index
    camera_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Of the images in a batch, which are seen as another camera would have taken them."""
    jitter_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Of the images in a batch, which are shifted and recoloured."""
    label_smoothing: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0
    precision: Precision = "int8"
    """Of the convolutions, on the wire."""

    def batches(self, images: int) -> int:
        """In one epoch. They are even: BatchNorm cannot take a last batch of one."""
        return max(1, min(round(images / self.batch_size), images // 2))

    @property
    def steps(self) -> int:
        return self.epochs * self.batches(self.max_images)

    @property
    def reach(self) -> float:
        """About the furthest that this training can move a weight."""
        return self.learning_rate * self.steps


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


# Agent to authenticator, each followed by its reply.


class Hello(Message, frozen=True):
    pass


class Terms(Message, frozen=True):
    encoder: Blob
    golden_set: Digest
    policy: Digest
    revoked: int
    """The site's tags up to this serial."""
    time: float
    """Renewal goes by the authenticator's clock, so the site's may be wrong."""
    head: Signed


class Submission(Message, frozen=True):
    dataset: Digest
    encoder: Digest
    embeddings: Blob


class Decision(Message, frozen=True):
    document: Signed
    verified: bool
    """Whether the document is a tag or a refusal."""


# Agent to coordinator.


class Join(Message, frozen=True):
    tag: Signed | None
    release: Digest | None = None
    """The model that the site holds."""


class Delivery(msgspec.Struct, frozen=True):
    record: Signed
    model: Blob


class Welcome(Message, frozen=True):
    """A reply cannot be replayed, so nobody can bring an old release back with one."""

    head: Signed
    release: Delivery | None
    withdrawn: tuple[Digest, ...]


class Update(Message, frozen=True):
    round: Index
    base_model: Digest
    tag: Signed | None
    delta: Blob


class Decline(Message, frozen=True):
    round: Index
    reason: Reason


# Coordinator to agent.


class Train(Message, frozen=True):
    round: Index
    frozen: Blob
    model: Blob
    recipe: Recipe
    seconds: Annotated[float, Meta(gt=0, le=7 * 86400)]


class News(Message, frozen=True):
    """Asks the site to join again at once."""


# The operator to either role, and the authenticator to the coordinator.


class Publish(Message, frozen=True):
    bulletin: Blob


class Inquiry(Message, frozen=True):
    site: Name | None = None
    """The site whose influence is wanted. Without one, the reply is the status."""


class Status(Message, frozen=True):
    """Also the content of `status.json`."""

    activity: str
    warnings: tuple[str, ...] = ()
    missing: dict[str, str] = {}
    """Who is not taking part, and why."""
    figures: dict[str, float] = {}
    awaited: tuple[str, ...] = ()
    """The sites whose update the open round still lacks."""


class Influence(Message, frozen=True):
    updates: int
    first_round: int | None
    releases: tuple[int, ...]
    """The rounds of those that stand, and that the site's updates went into."""
    withdrawn: tuple[int, ...]
    safe_round: int | None
    """Where a rollback would go to."""


# Anyone to either role.


class Ping(Message, frozen=True):
    pass


class Pong(Message, frozen=True):
    time: float


# Replies to any request.


class Done(Message, frozen=True):
    pass


class Denied(Message, frozen=True):
    reason: Reason


Content = (
    Hello
    | Terms
    | Submission
    | Decision
    | Join
    | Update
    | Decline
    | Train
    | Welcome
    | News
    | Publish
    | Inquiry
    | Status
    | Influence
    | Ping
    | Pong
    | Done
    | Denied
)


class Letter(msgspec.Struct, frozen=True):
    """A request, or the reply to the request with the same id. Always sealed, type included."""

    id: Id
    part: Literal["request", "reply"]
    content: Content


# Blob transfer. These are signed but not sealed: they hold only random ids and ciphertext.


class Pull(Message, frozen=True):
    blob: Id
    indexes: Annotated[tuple[Index, ...], Meta(max_length=WINDOW)]


class Chunk(Message, frozen=True):
    blob: Id
    index: Index
    data: Annotated[bytes, Meta(min_length=CHUNK_BYTES, max_length=CHUNK_BYTES)]


class Receipt(Message, frozen=True):
    blob: Id


class Gone(Message, frozen=True):
    blob: Id


Transfer = Pull | Chunk | Receipt | Gone
