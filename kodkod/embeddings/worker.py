"""The process that runs an embedding model and a reranker. `Embedder` starts it with an inherited socket's number."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from kodkod.embeddings.folder import pickle_refusal
from kodkod.embeddings.messages import CancelEmbedding, Embed, EmbedderReady, LoadEmbedder, Outcome, Score, Turn
from kodkod.errors import KodkodError
from kodkod.ipc.child import Link, link_to_parent

if TYPE_CHECKING:
    from kodkod.embeddings.encoder import Encoder
    from kodkod.embeddings.scorer import Scorer

logger = logging.getLogger("kodkod.embeddings.worker")


def _load(order: LoadEmbedder) -> "Encoder | Scorer":
    # The libraries read these as they are imported, which takes seconds and so comes after the link is up.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise pickle_refusal(order.folder)

    torch.load = refuse  # each kind of module finds its weights in its own way, and several fall back to a pickle
    from kodkod.embeddings.encoder import Encoder
    from kodkod.embeddings.scorer import Scorer

    try:
        model = (Scorer if order.reranks else Encoder)(order.folder, order.device)
    except torch.OutOfMemoryError as error:
        key = "rerank_model_name" if order.reranks else "embedding_model_name"
        raise KodkodError(
            f"The GPU has no room for {order.folder.name}. Set embeddings_device to cpu, or name it under {key}, so "
            "that it loads before the language model's cache takes the spare memory."
        ) from error
    if model.device == "cuda":
        model.reserve()
    return model


def _serve(encoder: "Encoder | None", scorer: "Scorer | None", link: Link) -> NoReturn:
    """Serve the requests in turns, so that a query does not wait for a whole document."""
    jobs: OrderedDict[int, Iterator[Outcome | None]] = OrderedDict()
    on_gpu = any(model and model.device == "cuda" for model in (encoder, scorer))
    while True:
        while not (jobs and link.commands.empty()):
            match link.commands.get():
                case Embed(number, texts):
                    assert encoder is not None
                    jobs[number] = encoder.embed(texts)
                case Score(number, query, documents, most):
                    assert scorer is not None
                    jobs[number] = scorer.score(query, documents, most)
                case CancelEmbedding(number):
                    jobs.pop(number, None)
        number, job = jobs.popitem(last=False)
        if (outcome := _take_turn(job, on_gpu)) is None:
            jobs[number] = job
        del job  # or one that is cancelled would keep its memory until the next request
        link.send(Turn(number, outcome))


def _take_turn(job: Iterator[Outcome | None], on_gpu: bool) -> Outcome | KodkodError | None:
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
        if on_gpu:
            torch.cuda.synchronize()  # raises if the fault has left the GPU unusable
        logger.exception("Embedding failed")
        return KodkodError(f"Embedding failed: {type(error).__name__}: {error}")


def main() -> NoReturn:
    link = link_to_parent()
    orders = link.commands.get()
    order, doing = orders[0], "be loaded"
    try:
        models: dict[bool, Any] = {}  # by whether it reranks
        for order in orders:
            models[order.reranks] = model = _load(order)
            if order.reranks:
                logger.info(f"Reranking with {order.folder.name} on {model.device}")
            else:
                width = models[False].dimensions
                logger.info(f"Embedding with {order.folder.name} on {model.device}, in {width} dimensions")
        encoder, on_cpu = models.get(False), any(model.device == "cpu" for model in models.values())
        link.send(EmbedderReady(encoder.dimensions if encoder else 0, on_cpu))
        doing = "go on"
        _serve(encoder, models.get(True), link)
    except KodkodError as error:
        link.die(str(error))
    except Exception as error:
        logger.debug("The embedding model stopped", exc_info=True)
        link.die(f"The embedding model {order.folder} could not {doing}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
