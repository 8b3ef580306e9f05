"""A lock that a forked child does not inherit from the thread that held it."""

import os
import threading
from contextlib import AbstractContextManager


def lasting_lock() -> AbstractContextManager[bool]:
    """A lock for a module's own state, which is never freed. A fork waits until no other thread holds it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
