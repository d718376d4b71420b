"""The process that runs an embedding model. `Embedder` starts it with the number of an inherited socket."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from kodkod.embeddings.folder import pickle_refusal
from kodkod.embeddings.messages import CancelEmbedding, Embed, Embedded, EmbedderReady, LoadEmbedder, Turn
from kodkod.errors import KodkodError
from kodkod.ipc.child import Link, link_to_parent

if TYPE_CHECKING:
    from kodkod.embeddings.encoder import Encoder

logger = logging.getLogger("kodkod.embeddings.worker")


def _load(order: LoadEmbedder) -> "Encoder":
    # The libraries read these as they are imported, which takes seconds and so comes after the link is up.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise pickle_refusal(order.folder)

    torch.load = refuse  # each kind of module finds its weights in its own way, and several fall back to a pickle
    from kodkod.embeddings.encoder import Encoder

    return Encoder(order.folder, order.device)


def _serve(encoder: "Encoder", link: Link) -> NoReturn:
    """Serve the requests in turns, so that a query does not wait for a whole document."""
    jobs: OrderedDict[int, Iterator[Embedded | None]] = OrderedDict()
    while True:
        while not (jobs and link.commands.empty()):
            match link.commands.get():
                case Embed(number, texts):
                    jobs[number] = encoder.embed(texts)
                case CancelEmbedding(number):
                    jobs.pop(number, None)
        number, job = jobs.popitem(last=False)
        if (outcome := _take_turn(encoder, job)) is None:
            jobs[number] = job
        del job  # or one that is cancelled would keep its memory until the next request
        link.send(Turn(number, outcome))


def _take_turn(encoder: "Encoder", job: Iterator[Embedded | None]) -> Embedded | KodkodError | None:
    import torch

    try:
        return next(job)
    except KodkodError as error:
        return KodkodError(str(error))  # without the traceback, which holds the job's memory
    except torch.OutOfMemoryError:
        return KodkodError(
            "The embedding model ran out of memory. Send shorter texts, or set embeddings_device to cpu."
        )
    except Exception as error:
        if encoder.device == "cuda":
            torch.cuda.synchronize()  # raises if the fault has left the GPU unusable
        logger.exception("Embedding failed")
        return KodkodError(f"Embedding failed: {type(error).__name__}: {error}")


def main() -> NoReturn:
    link = link_to_parent()
    order = link.commands.get()
    doing = "be loaded"
    try:
        encoder = _load(order)
        if encoder.device == "cuda":
            encoder.reserve()
        logger.info(f"Embedding with {order.folder.name} on {encoder.device}, in {encoder.dimensions} dimensions")
        link.send(EmbedderReady(encoder.dimensions, encoder.device == "cpu"))
        doing = "go on"
        _serve(encoder, link)
    except KodkodError as error:
        link.die(str(error))
    except Exception as error:
        logger.debug("The embedding model stopped", exc_info=True)
        link.die(f"The embedding model {order.folder} could not {doing}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
