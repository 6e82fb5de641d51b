"""Both sides of blob transfer, as state machines with no I/O.

Pushed chunks overflow a broker's queue and vanish, though every one is acknowledged. So the
receiver pulls, under one window over all its senders, and asks again for what does not come.
And the sender serves only so many receivers at a time, since each may leave a window in the broker.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from fededauth_protocol.messages import WINDOW, Pull

FIRST_PATIENCE = 2.0
MAX_PATIENCE = 30.0
SEATS = 48
"""How many receivers a sender serves at a time."""
TURN_SECONDS = 10.0
"""While others wait, a transfer goes to the back of the line after this long."""
_CHUNKS_AT_A_TIME = 4

Source = tuple[str, bytes]
"""A sender's name and a blob's id."""


@dataclass
class _Progress:
    missing: set[int]
    unasked: deque[int]
    asked: set[int] = field(default_factory=set)
    heard: float = 0.0
    patience: float = FIRST_PATIENCE
    stalled: bool = False
    turn_ends: float | None = None


class Window:
    def __init__(self) -> None:
        self._transfers: dict[Source, _Progress] = {}  # The first `WINDOW` have their turn.

    def begin(self, source: Source, chunks: int) -> None:
        self._transfers[source] = _Progress(set(range(chunks)), deque(range(chunks)))

    def end(self, source: Source) -> None:
        del self._transfers[source]

    def is_complete(self, source: Source) -> bool:
        return not self._transfers[source].missing

    def receive(self, source: Source, index: int, now: float) -> bool:
        """Whether this chunk is new and wanted."""
        transfer = self._transfers.get(source)
        if transfer is None or index not in transfer.missing:
            return False
        transfer.missing.remove(index)
        transfer.asked.discard(index)
        transfer.heard, transfer.stalled = now, False
        return True

    def pulls(self, now: float) -> list[tuple[str, Pull]]:
        """What to ask for now. Each in its turn gets an equal share, and a stalled one a chunk."""
        for source, transfer in self._in_turn():
            overdue = transfer.asked and now - transfer.heard > transfer.patience
            if overdue:
                transfer.unasked.extendleft(transfer.asked)
                transfer.asked.clear()
                transfer.patience = min(2 * transfer.patience, MAX_PATIENCE)
                transfer.stalled = True
            if overdue or (not transfer.asked and now > (transfer.turn_ends or now)):
                self._transfers[source], transfer.turn_ends = self._transfers.pop(source), None
        in_turn = self._in_turn()
        free = WINDOW - sum(len(transfer.asked) for _, transfer in in_turn)
        # Never more than half, so that one silent sender cannot keep a newcomer waiting.
        fair_share = WINDOW // max(2, len(in_turn))
        pulls = []
        for source, transfer in sorted(in_turn, key=lambda pair: pair[1].heard):
            share = 1 if transfer.stalled else fair_share
            if len(transfer.asked) > share // 2:
                continue  # Topping up in batches saves a signed message per chunk.
            indexes: list[int] = []
            while transfer.unasked and len(indexes) < min(free, share - len(transfer.asked)):
                index = transfer.unasked.popleft()
                if index in transfer.missing:
                    indexes.append(index)
            if indexes:
                if not transfer.asked:
                    transfer.heard = now
                transfer.turn_ends = transfer.turn_ends or now + TURN_SECONDS
                transfer.asked.update(indexes)
                free -= len(indexes)
                pulls.append((source[0], Pull(source[1], tuple(indexes))))
        return pulls

    def _in_turn(self) -> list[tuple[Source, _Progress]]:
        return list(islice(self._transfers.items(), WINDOW))


class Line:
    """The chunks that peers have asked a sender for. Those with a seat take turns."""

    def __init__(self) -> None:
        self._wanted: dict[str, dict[tuple[bytes, int], None]] = {}
        self._seated_until: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def ask(self, peer: str, blob: bytes, indexes: list[int]) -> None:
        if not self._may_be_served(peer):  # It has given up on what it asked for earlier.
            self._forget(peer, blob)
        wanted = self._wanted.setdefault(peer, {})
        for index in indexes[: max(0, 2 * WINDOW - len(wanted))]:
            wanted[blob, index] = None

    def finish(self, peer: str, blob: bytes) -> None:
        self._forget(peer, blob)
        if not self._wanted.get(peer):
            self._wanted.pop(peer, None)
            self._seated_until.pop(peer, None)

    def serve(self, now: float) -> list[tuple[str, bytes, int]] | None:
        """The next few chunks to send, or None if nobody may be served now."""
        self._seated_until = {peer: end for peer, end in self._seated_until.items() if now < end}
        if (peer := next(filter(self._may_be_served, self._wanted), None)) is None:
            return None
        self._seated_until.setdefault(peer, now + TURN_SECONDS)
        wanted = list(self._wanted.pop(peer))
        if rest := wanted[_CHUNKS_AT_A_TIME:]:
            self._wanted[peer] = dict.fromkeys(rest)
        return [(peer, *chunk) for chunk in wanted[:_CHUNKS_AT_A_TIME]]

    def _may_be_served(self, peer: str) -> bool:
        return peer in self._seated_until or len(self._seated_until) < SEATS

    def _forget(self, peer: str, blob: bytes) -> None:
        if peer in self._wanted:
            self._wanted[peer] = {one: None for one in self._wanted[peer] if one[0] != blob}
