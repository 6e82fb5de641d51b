"""The asyncio patterns that every daemon shares."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run[T](main: Coroutine[Any, Any, T]) -> T:
    """Windows' default loop cannot watch sockets, which the MQTT link needs."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(main)


class Worker(ThreadPoolExecutor):
    """A thread for heavy work, so that the connection stays alive."""

    def __init__(self, lanes: int = 1) -> None:
        super().__init__(lanes)

    async def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.submit(function, *args, **kwargs))


async def race[T](*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result or error of whichever ends first. The rest are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
