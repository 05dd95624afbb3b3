"""Recording one chunk while the next is computed."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ..results.records import Chunk


def overlap(
    chunks: Iterator[Chunk],
    record: Callable[[Chunk], None],
    should_stop: Callable[[], bool],
) -> None:
    with ThreadPoolExecutor(1, "shardwise") as pool:
        pending = pool.submit(lambda: None)
        for chunk in chunks:
            # Waiting here keeps at most two chunks in memory, however slow the disk.
            pending.result()
            pending = pool.submit(record, chunk)
            if should_stop():
                break
        pending.result()
