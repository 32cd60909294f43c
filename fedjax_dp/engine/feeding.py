"""Loads the next blocks into the host's memory, on threads, while the devices compute."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_THREADS = min(8, os.cpu_count() or 1)
MOST_LOADED = _THREADS + 2  # Results that exist at once, with the one that the caller has.


def prefetch(
    load: Callable[[Task], Result], tasks: Iterable[Task]
) -> Generator[Result, None, None]:
    """`map(load, tasks)` in order, with a bounded number of results loaded ahead."""
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="fedjax_dp_prefetch")
    try:
        for task in tasks:
            pending.append(pool.submit(load, task))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
