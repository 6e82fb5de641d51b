"""How much each sender may send unasked, as a token bucket with no I/O."""

from collections.abc import Set

RATE = 200.0
BURST = 4000.0
LETTER_COST = 10
"""A request is unsealed, handled and answered: about 20 a second, and 400 at once."""
BYTES_PER_TOKEN = 4096
MUTED_SECONDS = 60.0


class Floodgate:
    def __init__(self) -> None:
        self._spent: dict[str, tuple[float, float]] = {}
        self._muted_until: dict[str, float] = {}

    def charge(self, sender: str, cost: float, now: float) -> None:
        spent, then = self._spent.get(sender, (0.0, now))
        spent = max(0.0, spent - RATE * (now - then)) + cost
        if spent > BURST:
            self._muted_until[sender], spent = now + MUTED_SECONDS, 0.0
        self._spent[sender] = spent, now

    def muted(self, now: float) -> Set[str]:
        self._muted_until = {one: end for one, end in self._muted_until.items() if now < end}
        return self._muted_until.keys()
