"""Loading items in threads ahead of their use, with a bound on how many wait in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import islice


@contextmanager
def prefetch_results[T, R](
    load: Callable[[T], R], items: Iterable[T], thread_count: int, max_pending: int
) -> Iterator[Iterator[R]]:
    """Start calling `load` on `items` at once, and provide an iterator over the results, in order."""
    pool, remaining_items = ThreadPoolExecutor(thread_count, "skdd"), iter(items)
    futures: deque[Future[R]] = deque()

    def submit_items(count: int) -> None:
        futures.extend(pool.submit(copy_context().run, load, item) for item in islice(remaining_items, count))

    def iter_results() -> Iterator[R]:
        while futures:
            submit_items(1)
            yield futures.popleft().result()

    try:
        submit_items(max_pending)
        yield iter_results()
    finally:
        pool.shutdown(cancel_futures=True)


def split_batches[T](items: list[T], max_size: int) -> list[list[T]]:
    """Split `items` into consecutive batches of about equal size."""
    size = math.ceil(len(items) / math.ceil(len(items) / max_size)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]
