import time

import psutil


def assert_ends(process):
    """A zombie has ended too: in a container, nothing may be there to reap it."""
    for _ in range(200):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    raise AssertionError(f"{process} is still running")
