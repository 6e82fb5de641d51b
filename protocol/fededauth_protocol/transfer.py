"""The receiver's side of blob transfer, as a state machine with no I/O.

Pushed chunks overflow a broker's queue and vanish, though every one is acknowledged. So the
receiver pulls, under one window over all its senders, and asks again for what does not come.
"""

from collections import deque
from dataclasses import dataclass, field

from fededauth_protocol.messages import WINDOW, Pull

FIRST_PATIENCE = 2.0
MAX_PATIENCE = 30.0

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


class Window:
    def __init__(self) -> None:
        self._transfers: dict[Source, _Progress] = {}  # The longest unserved stands first.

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
        """What to ask for now. Each transfer gets an equal share, and a stalled one a chunk."""
        for transfer in self._transfers.values():
            if transfer.asked and now - transfer.heard > transfer.patience:
                transfer.unasked.extendleft(transfer.asked)
                transfer.asked.clear()
                transfer.patience = min(2 * transfer.patience, MAX_PATIENCE)
                transfer.stalled = True
        free = WINDOW - sum(len(transfer.asked) for transfer in self._transfers.values())
        # Never more than half, so that one silent sender cannot keep a newcomer waiting.
        fair_share = max(1, WINDOW // max(2, len(self._transfers)))
        pulls = []
        for source, transfer in list(self._transfers.items()):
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
                transfer.asked.update(indexes)
                free -= len(indexes)
                self._transfers[source] = self._transfers.pop(source)
                pulls.append((source[0], Pull(source[1], tuple(indexes))))
        return pulls
