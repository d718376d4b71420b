"""The process that runs the engine. `EngineClient` starts it with the number of an inherited socket."""

import gc
import logging
import os
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from kodkod.checkpoint.folder import check_draft, check_folder
from kodkod.engine.process import messages
from kodkod.engine.process.heartbeat import Heartbeat
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.ipc.child import Link, link_to_parent
from kodkod.protocol.types import Adapter, LoadOptions
from kodkod.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kodkod.engine.process.adapter_swap import AdapterSwapper

logger = logging.getLogger("kodkod.engine.process.worker")


def _check_room(question: messages.CheckRoom) -> NoReturn:
    from kodkod.engine.devices.budgets import check_room

    logging.disable(logging.WARNING)  # the load that follows gives the same warnings
    check_room(question.options, question.weight_bytes)
    os._exit(0)


def _fail(link: Link, error: KodkodError) -> NoReturn:
    link.die(str(error), out_of_memory=isinstance(error, OutOfMemory))


def _load(options: LoadOptions, link: Link, heartbeat: Heartbeat) -> "AdapterSwapper":
    check_folder(options.folder)
    tokenizer = Tokenizer(options.folder)
    check_draft(options)
    # Importing torch takes seconds, so it comes after the checks, and after the link can report its failure.
    from kodkod.engine.process.adapter_swap import load_engine

    swapper = load_engine(
        options,
        tokenizer,
        on_start=lambda rank_group: link.before_exit.append(rank_group.dismiss),
        on_failure=partial(_fail, link),
        progress=lambda done, total: link.send(messages.LoadStep(done, total)),
    )
    _freeze()
    heartbeat.loaded(swapper.engine.stats(), swapper.on_cpu)
    link.send(swapper.info)
    return swapper


def _freeze() -> None:
    """Freeze the heap, or a full collection would walk every object of torch and the model in the middle of a step."""
    gc.collect()
    gc.freeze()


def _set_adapters(swapper: "AdapterSwapper", adapters: tuple[Adapter, ...]) -> messages.Adapted:
    gc.unfreeze()  # or the cycles of the engine that is replaced would never be freed
    outcome = swapper.set_adapters(adapters)
    _freeze()
    return outcome


def _obey(command: object, swapper: "AdapterSwapper", link: Link, heartbeat: Heartbeat) -> None:
    match command:
        case messages.Submit(requests):
            for request in requests:
                swapper.engine.submit(request)
        case messages.Cancel(ids):
            for request_id in ids:
                swapper.engine.cancel(request_id)
        case messages.AskStats():
            link.send(swapper.engine.stats())
        case messages.SetAdapters(adapters):
            heartbeat.rest(swapper.engine.stats())
            link.send(_set_adapters(swapper, adapters))


def _serve(swapper: "AdapterSwapper", link: Link, heartbeat: Heartbeat) -> NoReturn:
    while True:
        if not (busy := swapper.engine.busy):
            heartbeat.rest(swapper.engine.stats())
        # Only those that have come by now, or a flood of commands would keep the engine from stepping.
        for _ in range(link.commands.qsize() or (0 if busy else 1)):
            command = link.commands.get()
            heartbeat.work(swapper.engine.stats())
            _obey(command, swapper, link, heartbeat)
        if swapper.engine.busy:
            heartbeat.work(swapper.engine.stats())
            passes = swapper.engine.passes
            if events := swapper.engine.step():
                link.send(messages.Stepped(events))
            if swapper.engine.passes != passes:
                heartbeat.progress()


def main() -> NoReturn:
    link = link_to_parent()
    first = link.commands.get()
    try:
        if isinstance(first, messages.CheckRoom):
            _check_room(first)
        heartbeat = Heartbeat(link, first)
        _serve(_load(first, link, heartbeat), link, heartbeat)
    except KodkodError as error:
        _fail(link, error)
    except Exception as error:
        logger.exception("The engine stopped")
        link.die(f"The engine stopped on an unexpected error: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
