"""How a process is told to stop."""

import signal
from types import FrameType


def stop_as_on_ctrl_c() -> None:
    """Other requests to stop go to SIGINT's handler, which under asyncio cancels the main task.

    A KeyboardInterrupt of their own would land in whichever task was running, at any line.
    """
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGTERM", "SIGBREAK"):  # The second is how Windows stops a service.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Without raising SIGINT, which Ray blocks in all that it starts."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)
