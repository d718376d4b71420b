"""Faults that a real card would not report. Each is also written to a file, so that it fails the run even if the code
under test catches it, or meets it in a child process."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

VARIABLE = "VIRTUAL_GPU_FAULTS"


class Hazard(RuntimeError):
    """A card would go on with wrong data, hang, or lose its context."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if path := os.environ.get(VARIABLE):
            with open(path, "a") as file:
                print(message, file=file)


@contextlib.contextmanager
def planted() -> Iterator[None]:
    """Hazards in here are raised, but do not fail the run."""
    with mock.patch.dict(os.environ, {VARIABLE: ""}):
        yield
