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
    from kodkod.checkpoint.reader import Checkpoint
    from kodkod.engine.draft.loading import DraftLoader
    from kodkod.engine.parallel.leader import load_any
    from kodkod.engine.process.adapter_swap import AdapterSwapper

    def progress(done: int, total: int) -> None:
        link.send(messages.LoadStep(done, total))

    draft = DraftLoader(progress)
    base = load_any(
        Checkpoint(options.folder),
        options,
        progress,
        on_start=lambda rank_group: link.before_exit.append(rank_group.dismiss),
        on_failure=partial(_fail, link),
        fit=draft.fit,
    )
    live = AdapterSwapper(base, tokenizer, draft.model)
    _freeze()
    on_cpu = any(segment.device.type == "cpu" for segment in base.model.segments)
    heartbeat.loaded(live.engine.stats(), on_cpu or options.cpu_moe_offload_layers > 0)
    link.send(live.info)
    return live


def _freeze() -> None:
    """Full collections would otherwise walk every object of torch and the model in the middle of a step."""
    gc.collect()
    gc.freeze()


def _set_adapters(live: "AdapterSwapper", adapters: tuple[Adapter, ...]) -> messages.Adapted:
    gc.unfreeze()  # or the cycles of the engine that is replaced would never be freed
    outcome = live.set_adapters(adapters)
    _freeze()
    return outcome


def _obey(command: object, live: "AdapterSwapper", link: Link, heartbeat: Heartbeat) -> None:
    match command:
        case messages.Submit(requests):
            for request in requests:
                live.engine.submit(request)
        case messages.Cancel(ids):
            for request_id in ids:
                live.engine.cancel(request_id)
        case messages.AskStats():
            link.send(live.engine.stats())
        case messages.SetAdapters(adapters):
            heartbeat.rest(live.engine.stats())
            link.send(_set_adapters(live, adapters))


def _serve(live: "AdapterSwapper", link: Link, heartbeat: Heartbeat) -> NoReturn:
    while True:
        if not (busy := live.engine.busy):
            heartbeat.rest(live.engine.stats())
        # Only those that have come by now, or a flood of commands would keep the engine from stepping.
        for _ in range(link.commands.qsize() or int(not busy)):
            command = link.commands.get()
            heartbeat.work(live.engine.stats())
            _obey(command, live, link, heartbeat)
        if live.engine.busy:
            heartbeat.work(live.engine.stats())
            passes = live.engine.passes
            if events := live.engine.step():
                link.send(messages.Stepped(events))
            if live.engine.passes != passes:
                heartbeat.progress()


def main() -> NoReturn:
    link = link_to_parent()
    first = link.commands.get()
    try:
        if isinstance(first, messages.CheckRoom):
            _check_room(first)
        assert isinstance(first, messages.Load)
        logging.getLogger("kodkod").setLevel(first.log_level)
        heartbeat = Heartbeat(link, first.options)
        _serve(_load(first.options, link, heartbeat), link, heartbeat)
    except KodkodError as error:
        _fail(link, error)
    except Exception as error:
        logger.exception("The engine stopped")
        link.die(f"The engine stopped on an unexpected error: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
