"""Functions for a pool's children to call."""

import os
import resource
import signal
import threading


def raise_wrapped():
    raise ValueError("a listing\nof the kernel") from RuntimeError("CUDA error: an illegal access\nand advice")


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def leave():
    print("last words")
    os._exit(3)


def hang():
    threading.Event().wait()


def meet(pipe, mode):
    """Returns only if another call has the same pipe open at the same time."""
    with open(pipe, mode):
        return os.getpid()
