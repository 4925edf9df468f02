"""Settings of the whole process. This module imports little, so that it can run before torch is imported."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

_POLL_SECONDS = 0.5
# About a quarter of a millisecond, which still spans the gap between two operations. The default is 30 times as long.
_SPIN_COUNT = 10_000
# The number of new objects after which cycles are collected. The trainer also collects after its larger runs.
_COLLECTION_THRESHOLD = 500_000
# How long a thread that decodes photos waits for the GIL while another one imports. The default is ten times as long.
_SWITCH_INTERVAL_SECONDS = 0.0005


def initialize_worker(parent_pid: int, devices: tuple[str, ...], tune_process: Callable[[], object]) -> None:
    """Tune a worker process, and make it exit with its parent.

    joblib reuses a process only for equal arguments, so `devices` keeps one from moving to another GPU.
    """
    tune_process()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)


def limit_spin_count() -> bool:
    """Set GOMP_SPINCOUNT, unless it is too late or the user has chosen a policy. Returns whether it was set.

    On a busy machine, an idle thread of torch that spins keeps the thread that it waits for from running. GNU OpenMP
    reads the variable once, when torch is imported.
    """
    if "torch" in sys.modules or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return False
    os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    return True


def run_as_process(main: Callable[[], int]) -> NoReturn:
    """Call `main`, and exit with its status. The process is tuned to start and to end seconds sooner.

    Python would scan the objects of the large libraries many times while they load, and free them one by one at exit.
    """
    statuses: list[int] = []

    def exit_without_teardown() -> None:
        if statuses:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError, ValueError):
                    stream.flush()
            os._exit(statuses[0])

    gc.set_threshold(_COLLECTION_THRESHOLD)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    # Handlers run in reverse order, so those that the libraries register later still run.
    atexit.register(exit_without_teardown)
    statuses.append(main())
    raise SystemExit(statuses[0])


def import_torch() -> None:
    """Import torch with the limit, and leave the environment unchanged."""
    is_limited = limit_spin_count()
    try:
        import_module("torch")
    finally:
        if is_limited:
            del os.environ["GOMP_SPINCOUNT"]
