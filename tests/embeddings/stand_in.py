"""The embedder's worker without torch. Files in the model's folder, and texts, say what is to go wrong."""

import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np

from kodkod.embeddings import worker
from kodkod.embeddings.messages import Embedded
from kodkod.errors import KodkodError


class Encoder:
    device, dimensions = "cpu", 1

    def __init__(self, order):
        self._folder = folder = order.folder
        if (folder / "refuse").exists():
            raise KodkodError("It was told to refuse.")
        if (folder / "freeze").exists():
            os.kill(os.getpid(), signal.SIGSTOP)
        if (folder / "hang").exists():
            threading.Event().wait()

    def embed(self, texts):
        if "hang" in texts:
            threading.Event().wait()
        if "endless" in texts:
            (self._folder / "begun").touch()
            try:
                while True:
                    yield time.sleep(0.01)
            finally:
                (self._folder / "dropped").touch()
        yield Embedded(np.array([[len(text)] for text in texts], np.float32), 1)


if __name__ == "__main__":
    sys.modules["torch"] = SimpleNamespace(OutOfMemoryError=MemoryError)
    worker._load = Encoder
    worker.main()
