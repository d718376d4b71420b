"""The Python API: a model that runs in the caller's process. Import its names from `kodkod`."""

import difflib
import functools
import gc
import inspect
import itertools
import logging
import numbers
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, TypeVar, get_args

import torch

from kodkod.chat.controls import Controls
from kodkod.chat.endings import Endings, endings
from kodkod.chat.prompt import Writer
from kodkod.chat.template import load_template
from kodkod.checkpoint.folder import check_draft, check_folder
from kodkod.checkpoint.versions import has_changed, version_of
from kodkod.engine.core import Engine
from kodkod.engine.devices.budgets import check_room
from kodkod.engine.process.adapter_swap import load_engine
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.hub.repository import Repository
from kodkod.protocol.types import (
    CacheMode,
    Drafting,
    Event,
    Failed,
    Finished,
    KernelChoice,
    LoadOptions,
    Output,
    Request,
    Sampling,
)
from kodkod.protocol.validate import check_request
from kodkod.settings.schema import KEYS
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]
_Item = TypeVar("_Item")
_Arguments = ParamSpec("_Arguments")


def _checked_call(function: Callable[_Arguments, _Item]) -> Callable[_Arguments, _Item]:
    """A call that does not fit the signature raises a `KodkodError`, as a bad value does."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Item:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            names = [name for name in signature.parameters if name != "self"]
            close = [near for name in keywords if name not in names for near in difflib.get_close_matches(name, names)]
            advice = (
                f"Did you mean {close[0]}?" if close else f"It takes {names[0]}, and by name {', '.join(names[1:])}."
            )
            raise KodkodError(f"{function.__name__}: {error}. {advice}") from None
        return function(*arguments, **keywords)

    return call


@_checked_call
def load(
    folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    max_seq_len: int | None = None,
    cache_size: int | Literal["auto"] | None = None,
    cache_mode: str = "FP16",
    rope_scale: float = 1.0,
    rope_alpha: float | Literal["auto"] = 1.0,
    rope_yarn: float = 1.0,
    devices: str | Sequence[str] = (),
    gpu_split: Sequence[float] = (),
    kernels: KernelChoice = "auto",
    tensor_parallel: bool = False,
    gpu_layers: int | Literal["auto"] | None = None,
    cpu_moe_offload_layers: int = 0,
    draft_mode: Literal["model", "ngram", "disabled"] = "model",
    draft_model: str | os.PathLike[str] | None = None,
    draft_cache_mode: str = "FP16",
    draft_rope_scale: float = 1.0,
    draft_rope_alpha: float | Literal["auto"] = 1.0,
    draft_rope_yarn: float = 1.0,
    draft_gpu_split: Sequence[float] = (),
    draft_num_tokens: int | None = None,
    dynamic_draft: bool = True,
    ngram_match_min: int = 2,
) -> "Model":
    """Load the model in `folder`, and any draft model in `draft_model`. Either may be a Hugging Face id, as a string.
    The other options mean what they do for `kodkod serve`. Raises `KodkodError`."""
    if not isinstance(folder, str | os.PathLike):
        raise _wrong("folder", folder, "a path or a Hugging Face id")
    if not isinstance(revision, str | None):
        raise _wrong("revision", revision, "the name of a branch, a tag or a commit")
    if kernels not in get_args(KernelChoice):
        raise _wrong("kernels", kernels, f"one of {', '.join(get_args(KernelChoice))}")
    if _integer("cpu_moe_offload_layers", cpu_moe_offload_layers) < 0:
        raise _wrong("cpu_moe_offload_layers", cpu_moe_offload_layers, "0 or more")
    _check_draft_choice(draft_mode, draft_model)
    draft = Drafting(
        tokens=None if draft_num_tokens is None else _integer("draft_num_tokens", draft_num_tokens),
        dynamic=_switch("dynamic_draft", dynamic_draft),
        match_min=_integer("ngram_match_min", ngram_match_min),
        cache_mode=_cache_mode("draft_cache_mode", draft_cache_mode),
        gpu_split=_sizes("draft_gpu_split", draft_gpu_split),
        rope_scale=_factor("draft_rope_scale", draft_rope_scale),
        rope_alpha=_factor("draft_rope_alpha", draft_rope_alpha),
        rope_yarn=_factor("draft_rope_yarn", draft_rope_yarn),
    )
    names = [name.strip() for name in devices.split(",")] if isinstance(devices, str) else devices
    options = LoadOptions(
        folder=Path(),
        max_seq_len=None if max_seq_len is None else _integer("max_seq_len", max_seq_len),
        cache_size=cache_size if cache_size in (None, "auto") else _integer("cache_size", cache_size),
        cache_mode=_cache_mode("cache_mode", cache_mode),
        devices=_items("devices", names, str, "a list of names such as 'cuda:0'"),
        gpu_split=_sizes("gpu_split", gpu_split),
        kernels=kernels,
        tensor_parallel=_switch("tensor_parallel", tensor_parallel),
        gpu_layers=gpu_layers if gpu_layers in (None, "auto") else _integer("gpu_layers", gpu_layers),
        cpu_moe_offload_layers=int(cpu_moe_offload_layers),
        rope_scale=_factor("rope_scale", rope_scale),
        rope_alpha=_factor("rope_alpha", rope_alpha),
        rope_yarn=_factor("rope_yarn", rope_yarn),
    )
    source = _located(folder, revision)
    if (draft_model is not None or draft_mode == "ngram") and draft.tokens != 0:
        draft_folder = None if draft_model is None else fetched(_located(draft_model, None))
        options = replace(options, draft=replace(draft, folder=draft_folder))
    return Model(replace(options, folder=fetched(source, functools.partial(check_room, options))))


def _located(name: str | os.PathLike[str], revision: str | None) -> Path | Repository:
    """A path object is never taken for a Hugging Face id."""
    if isinstance(name, str):
        return locate(name, revision)
    if revision:
        raise _wrong("revision", revision, "None for a folder on this machine")
    return Path(name).expanduser()


def _check_draft_choice(mode: str, folder: str | os.PathLike[str] | None) -> None:
    if mode not in ("model", "ngram", "disabled"):
        raise _wrong("draft_mode", mode, "one of model, ngram, disabled")
    if folder is None:
        return
    if not isinstance(folder, str | os.PathLike):
        raise _wrong("draft_model", folder, "a path or a Hugging Face id")
    if mode != "model":
        raise _wrong("draft_mode", mode, "'model' if a draft_model is given")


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

    @_checked_call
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
        pieces = self.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
            stop=stop,
        )
        return "".join(pieces)

    @_checked_call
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
        """What `generate` returns, in pieces as they are made. Closing or dropping the stream cancels the rest."""
        sampling = Sampling(
            temperature=_number("temperature", temperature),
            top_k=_integer("top_k", top_k),
            top_p=_number("top_p", top_p),
            min_p=_number("min_p", min_p),
            repetition_penalty=_number("repetition_penalty", repetition_penalty),
            presence_penalty=_number("presence_penalty", presence_penalty),
            frequency_penalty=_number("frequency_penalty", frequency_penalty),
            seed=None if seed is None else _integer("seed", seed),
        )
        stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
        tokens, info = self._encode(prompt), self._open_engine().info
        ends = Endings((), ()) if isinstance(prompt, str) else self._endings
        request = Request(
            id=next(self._ids),
            prompt=tuple(tokens),
            max_tokens=None if max_tokens is None else _integer("max_tokens", max_tokens),
            sampling=sampling,
            stop_strings=_items("stop", stops, str, "a string or a list of strings") + ends.strings,
            stop_tokens=tuple(token for token in ends.tokens if token < info.vocab_size),
        )
        check_request(request, info)
        return self._run(request)

    def close(self) -> None:
        """Free the model's memory. Its open streams, and later calls, raise `KodkodError`."""
        with self._lock:
            self._free()
        gc.collect()
        torch.cuda.empty_cache()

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
        messages = _items("prompt", prompt, Mapping, wanted)
        if not messages or not all(isinstance(message.get("role"), str) for message in messages):
            raise _wrong("prompt", prompt, wanted)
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
    """When a model is closed or dropped, and at exit. The engine's graphs must go before the ranks' group does."""
    engines.clear()
    for rank_group in rank_groups:
        gc.collect()
        rank_group.close()


def _wrong(name: str, value: object, wanted: str) -> KodkodError:
    return KodkodError(f"{name} is {value!r:.80}, but it must be {wanted}.")


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong(name, value, "a whole number")
    return int(value)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong(name, value, "a number")
    return float(value)


def _factor(name: str, value: object) -> Any:
    """A factor of rope scaling, within the bounds of the server's key of that name."""
    text = "auto" if value == "auto" else repr(_number(name, value))
    try:
        return KEYS[name].parse(text)
    except KodkodError as error:
        raise KodkodError(f"{name}: {error}") from error


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong(name, value, "True or False")
    return value


def _cache_mode(name: str, value: object) -> CacheMode:
    if not isinstance(value, str):
        raise _wrong(name, value, "a string such as 'Q4' or '8,4'")
    return CacheMode.parse(value)


def _sizes(name: str, values: Sequence[float]) -> tuple[float, ...]:
    return tuple(map(float, _items(name, values, numbers.Real, "a list of sizes in GB")))


def _items(name: str, values: Sequence[_Item], kind: type, wanted: str) -> tuple[_Item, ...]:
    if not isinstance(values, Sequence) or not all(isinstance(value, kind) for value in values):
        raise _wrong(name, values, wanted)
    return tuple(values)
