"""Keeps `share_memory_` in another thread from freeing the weights that a kernel is reading.

It moves a storage to new memory, so a reference to the tensor does not keep the old address valid.
"""

import os
import threading
import time

from torch import storage


class _NoSharing:
    """Take addresses and use them inside this context. Any number of threads can be in it at once.

    The first of them takes the lock that PyTorch needs to start such a move, and the last one gives it back.
    """

    def __init__(self) -> None:
        self.guard, self.readers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.guard:
            while not self.readers and storage._share_memory_lock.acquire() and storage._share_memory_map:
                storage._share_memory_lock.release()  # A move has started, and it needs the lock again to finish.
                time.sleep(0.001)
            self.readers += 1

    def __exit__(self, *error: object) -> None:
        with self.guard:
            self.readers -= 1
            if not self.readers:
                storage._share_memory_lock.release()

    def after_fork(self) -> None:
        """A data loader's worker has none of its parent's other threads, and it must be able to share its batches."""
        self.guard, self.readers, storage._share_memory_lock = threading.Lock(), 0, threading.Lock()


no_sharing = _NoSharing()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=no_sharing.after_fork)
