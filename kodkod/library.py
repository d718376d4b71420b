"""The Python API: a model that runs in the caller's process. Import its names from `kodkod`."""

import functools
import gc
import itertools
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from kodkod.chat.controls import Controls
from kodkod.chat.endings import Endings, endings
from kodkod.chat.prompt import Writer
from kodkod.chat.template import load_template
from kodkod.checkpoint.folder import check_draft, check_folder
from kodkod.checkpoint.versions import has_changed, version_of
from kodkod.engine.core import Engine
from kodkod.engine.devices.budgets import check_room
from kodkod.engine.devices.oom import release_memory
from kodkod.engine.process.adapter_swap import load_engine
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.hub.repository import Repository
from kodkod.protocol.types import Event, Failed, Finished, KernelChoice, LoadOptions, Output, Request, Sampling
from kodkod.protocol.validate import check_request
from kodkod.settings.arguments import as_integer, as_number, as_settings, as_tuple, checked_call, wrong_value
from kodkod.settings.schema import KEYS
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]


@checked_call
def load(
    folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    max_seq_len: int | None = None,
    cache_size: int | Literal["auto"] | None = None,
    cache_mode: str | None = None,
    rope_scale: float = 1.0,
    rope_alpha: float | Literal["auto"] = 1.0,
    rope_yarn: float = 1.0,
    devices: str | Sequence[str] = (),
    gpu_split: Sequence[float] = (),
    kernels: KernelChoice = "auto",
    int8_prefill: bool = True,
    tensor_parallel: bool = False,
    gpu_layers: int | Literal["auto"] | None = None,
    cpu_moe_offload_layers: int = 0,
    draft_mode: Literal["model", "mtp", "ngram", "disabled"] = "model",
    draft_model: str | os.PathLike[str] | None = None,
    draft_cache_mode: str = "FP16",
    draft_rope_scale: float = 1.0,
    draft_rope_alpha: float | Literal["auto"] = 1.0,
    draft_rope_yarn: float = 1.0,
    draft_gpu_split: Sequence[float] = (),
    draft_num_tokens: int | None = None,
    dynamic_draft: bool = True,
    ngram_match_min: int = 2,
    sysmem_kv_cache: float | None = None,
    sysmem_recurrent_cache: float | None = None,
) -> "Model":
    """Load the model in `folder`, and any draft model in `draft_model`. Either may be a GGUF file, or a Hugging Face id
    as a string. The other options mean what they do for `kodkod serve`. Raises `KodkodError`."""
    given = {name: value for name, value in locals().items() if name in KEYS and name != "revision"}
    if draft_mode not in ("model", "mtp", "ngram", "disabled"):
        raise wrong_value("draft_mode", draft_mode, "one of model, mtp, ngram, disabled")
    if draft_model is not None and draft_mode != "model":
        raise wrong_value("draft_mode", draft_mode, "'model' if a draft_model is given")
    settings, source = as_settings(given), _located("folder", folder, revision)
    if draft_model is not None and settings.draft_num_tokens != 0:
        draft_folder = fetched(_located("draft_model", draft_model))
        settings = replace(settings, draft_model_dir=Path(), draft_model_name=str(draft_folder))
    options = settings.load_options(Path())
    return Model(replace(options, folder=fetched(source, functools.partial(check_room, options))))


def _located(argument: str, name: object, revision: object = None) -> Path | Repository:
    """Where a model is. A path object is never taken for a Hugging Face id."""
    if not isinstance(name, str | os.PathLike):
        raise wrong_value(argument, name, "a path or a Hugging Face id")
    if not isinstance(revision, str | None):
        raise wrong_value("revision", revision, "the name of a branch, a tag or a commit")
    if isinstance(name, str):
        return locate(name, revision)
    if revision:
        raise wrong_value("revision", revision, "None for a folder on this machine")
    return Path(name).expanduser()


class Model:
    """A loaded model, made by `kodkod.load`. Streams that are open together, in any threads, run as one batch."""

    def __init__(self, options: LoadOptions) -> None:
        version = version_of(options.folder, *filter(None, [options.draft.folder if options.draft else None]))
        check_folder(options.folder)
        self._tokenizer = Tokenizer(options.folder)
        self._template = load_template(options.folder, self._tokenizer.special_tokens)
        check_draft(options)
        self._engines: list[Engine] = []  # one, until the model is closed
        rank_groups: list[RankGroup] = []  # one, with tensor parallelism
        self._free = weakref.finalize(self, _free, self._engines, rank_groups)
        try:
            self._engines.append(load_engine(options, self._tokenizer, on_start=rank_groups.append).engine)
            if has_changed(version):
                raise KodkodError(f"The files of {options.folder} changed while it loaded. Load it again.")
        except BaseException:
            self._free()
            raise
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._inboxes: dict[int, deque[Event]] = {}
        # The garbage collector may close a stream in the middle of a step, so that only leaves a note here.
        self._closed_streams: deque[int] = deque()

    @checked_call
    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> str:
        """The continuation of a string, or the reply to a list of chat messages."""
        given = {name: value for name, value in locals().items() if name != "self"}
        return "".join(self.stream(**given))

    @checked_call
    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Generator[str, None, None]:
        """Yield the text of `generate` in pieces as they are made. Closing or dropping the stream cancels it."""
        sampling = Sampling(
            temperature=as_number("temperature", temperature),
            top_k=as_integer("top_k", top_k),
            top_p=as_number("top_p", top_p),
            min_p=as_number("min_p", min_p),
            repetition_penalty=as_number("repetition_penalty", repetition_penalty),
            presence_penalty=as_number("presence_penalty", presence_penalty),
            frequency_penalty=as_number("frequency_penalty", frequency_penalty),
            seed=None if seed is None else as_integer("seed", seed),
        )
        stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
        tokens, info = self._encode(prompt), self._open_engine().info
        ends = Endings((), ()) if isinstance(prompt, str) else self._endings
        request = Request(
            id=next(self._ids),
            prompt=tuple(tokens),
            max_tokens=None if max_tokens is None else as_integer("max_tokens", max_tokens),
            sampling=sampling,
            stop_strings=as_tuple("stop", stops, str, "a string or a list of strings") + ends.strings,
            stop_tokens=tuple(token for token in ends.tokens if token < info.vocab_size),
        )
        check_request(request, info)
        return self._run(request)

    def close(self) -> None:
        """Free the model's memory. Its open streams, and later calls, raise `KodkodError`."""
        with self._lock:
            if self._engines:
                self._engines[0].tier.close()  # its pending copies would keep the cache alive
            self._free()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> Engine:
        if not self._engines:
            raise KodkodError("This model is closed. Call kodkod.load again.")
        return self._engines[0]

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        wanted = "a string, or a list of messages such as {'role': 'user', 'content': 'Hi'}"
        messages = as_tuple("prompt", prompt, Mapping, wanted)
        if not messages or not all(isinstance(message.get("role"), str) for message in messages):
            raise wrong_value("prompt", prompt, wanted)
        if self._template is None:
            raise KodkodError("This model has no chat template. Give the prompt as a string.")
        return self._controls.encode(Writer(self._template, [], {}, logger.info, self._controls).write(messages))

    @functools.cached_property
    def _controls(self) -> Controls:
        assert self._template is not None
        return Controls(self._tokenizer, self._template)

    @functools.cached_property
    def _endings(self) -> Endings:
        assert self._template is not None
        return endings(self._template, self._controls)

    def _run(self, request: Request) -> Generator[str, None, None]:
        inbox: deque[Event] = deque()
        try:
            with self._lock:
                self._inboxes[request.id] = inbox
                self._open_engine().submit(request)
            while not isinstance(event := self._next_event(inbox), Finished):
                if isinstance(event, Failed):
                    raise KodkodError(event.message)
                if isinstance(event, Output) and event.text:
                    yield event.text
        finally:
            self._closed_streams.append(request.id)

    def _next_event(self, inbox: deque[Event]) -> Event:
        while not inbox:
            with self._lock:
                if not inbox:
                    self._step(self._open_engine())
        return inbox.popleft()

    def _step(self, engine: Engine) -> None:
        while self._closed_streams:
            engine.cancel(closed := self._closed_streams.popleft())
            self._inboxes.pop(closed, None)
        try:
            for event in engine.step():
                self._inboxes[event.id].append(event)
        except BaseException as error:
            # Ctrl-C can cut a step anywhere. No request that was open can be trusted after that, but new ones can.
            for request_id, inbox in self._inboxes.items():
                engine.cancel(request_id)
                cause = f"Generation was interrupted by {type(error).__name__}."
                inbox.append(Failed(request_id, str(error) if isinstance(error, KodkodError) else cause))
            raise


def _free(engines: list[Engine], rank_groups: list[RankGroup]) -> None:
    """Free a model when it is closed or dropped, and at exit. Its graphs must go before the rank group does."""
    engines.clear()
    for rank_group in rank_groups:
        gc.collect()
        rank_group.close()
