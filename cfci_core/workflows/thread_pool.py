"""A thread pool for processing several cases concurrently."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

MAX_CONCURRENT_CASES = 8  # a case needs up to 1 GB of memory


@contextmanager
def create_case_pool(case_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool for `case_count` cases, with torch's threads divided among its workers.

    Parallelism across cases gives more throughput than parallelism within a case. On exit, pending tasks are
    cancelled and torch's thread count is restored.
    """
    thread_count = torch.get_num_threads()
    worker_count = max(min(thread_count, case_count, MAX_CONCURRENT_CASES), 1)
    torch.set_num_threads(thread_count // worker_count)
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
