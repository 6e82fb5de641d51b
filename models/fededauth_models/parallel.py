"""Work on many photos with every core, in order and in flat memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MOST_THREADS = 8
"""Each may hold a whole decoded photo."""


def in_parallel[T, R](work: Callable[[T], R], items: Iterable[T], threads: int = 0) -> Iterator[R]:
    threads = threads or min(os.process_cpu_count() or 1, _MOST_THREADS)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
