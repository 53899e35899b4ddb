"""Runs a check in a forked child."""

import os
import signal
import threading
import traceback
import warnings
from contextlib import contextmanager


def assert_in_child(check):
    """Fails unless `check()` returns something true in a forked child, without hanging."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX and Python both warn of a fork among threads
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            os._exit(0 if check() else 1)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextmanager
def stopped_inside(work):
    """Runs `work(stop)` on a thread, which stays in its call of `stop()` until the block ends."""
    arrived, go_on = threading.Event(), threading.Event()

    def stop():
        if threading.current_thread() is thread:
            arrived.set()
            go_on.wait()

    thread = threading.Thread(target=work, args=[stop])
    thread.start()
    try:
        assert arrived.wait(120)
        yield
    finally:
        go_on.set()
        thread.join()
