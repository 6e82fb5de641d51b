"""How a process is told to stop."""

import signal


def stop_as_on_ctrl_c() -> None:
    """Other requests to stop become SIGINT, which asyncio turns into a cancellation.

    A KeyboardInterrupt of their own would land in whichever task was running, at any line.
    """
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGTERM", "SIGBREAK"):  # The second is how Windows stops a service.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: signal.raise_signal(signal.SIGINT))
