"""Every setting, described once. config.yml, TABBY_* variables and flags are all read through this schema.

The schema uses only the standard library, so that the command line can be built where the web packages are missing.
"""

# ruff: noqa: RUF009 (_key and its kin return a dataclass field)

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, CacheMode, Drafting, KernelChoice, LoadOptions
from kodkod.settings import values

# "text" keeps its outer whitespace. The items of "names" may hold spaces, and those of "list" may not.
ValueShape = Literal["single", "text", "switch", "list", "names", "variables", "adapters"]


@dataclass(frozen=True)
class Key:
    """Where a setting lives, and how what is written becomes its value."""

    section: str
    parse_item: Callable[[Any], Any]
    help: str
    shape: ValueShape
    per_model: bool  # a load request or a model's tabby_config.yml may set it
    commands: tuple[str, ...]  # those besides `serve` that have a flag for it

    def parse(self, given: object) -> Any:
        """The value of what was `given` as text or as JSON-like data."""
        match self.shape:
            case "list":
                # `gpu_split: auto` is how TabbyAPI's first files leave the list empty.
                return tuple(self.parse_item(word) for word in values.words(given) if word.lower() != "auto")
            case "names":
                return tuple(map(self.parse_item, values.names(given)))
            case "variables" | "adapters":
                return self.parse_item(given)
            case "text":
                return self.parse_item(values.flag_text(given))
        return self.parse_item(values.flag_text(given).strip())

    def accepts(self, text: str) -> bool:
        try:
            self.parse(text)
        except KodkodError:
            return False
        return True


def _key(
    section: str,
    parse: Callable[[Any], Any],
    default: Any,
    help: str,
    shape: ValueShape = "single",
    *,
    per_model: bool = False,
    also: str = "",
) -> Any:
    shape = "switch" if parse in (values.switch, values.switch_or_auto) else shape
    key = Key(section, parse, help, shape, per_model=per_model, commands=tuple(also.split()))
    if shape == "variables":
        return field(default_factory=dict, hash=False, metadata={"key": key})
    return field(default=default, metadata={"key": key})


def _off(section: str, help: str) -> Any:
    return _key(section, values.switch, False, help)


_per_model = partial(_key, "model", per_model=True)
_draft = partial(_key, "draft_model", per_model=True)
_planned, _planned_draft = partial(_per_model, also="plan"), partial(_draft, also="plan")


@dataclass(frozen=True)
class Settings:
    """All settings. They are flat, because a key's name is also its flag and so is unique across sections."""

    host: str = _key("network", str, "127.0.0.1", "address to listen on; 0.0.0.0 serves other machines too")
    port: int = _key("network", values.port, 5000, "port to listen on; 0 takes any free one")
    disable_auth: bool = _off("network", "answer requests that carry no API key")
    allowed_origins: tuple[str, ...] = _key(
        "network", values.origin, (), "web origins that may call the server, such as http://localhost:8000", "names"
    )
    send_tracebacks: bool = _off("network", "put the traceback of a server fault in its reply")
    sse_ping_interval: float = _key("network", values.amount, 15, "seconds between a stream's keep-alives; 0 is off")
    max_body_mb: int = _key("network", values.count, 64, "largest request body, in MB")
    max_queued_requests: int = _key("network", values.count, 1024, "most replies under way or waiting; more get 429")
    drain_seconds: float = _key("network", values.amount, 30, "time that SIGTERM gives open requests to finish")

    log_level: str = _key("logging", values.log_level, "INFO", "DEBUG, INFO, WARNING, ERROR or CRITICAL")
    log_format: Literal["text", "json"] = _key(
        "logging", values.choice("text", "json"), "text", "text, or json for one object on each line"
    )
    log_prompt: bool = _off("logging", "log each prompt")
    log_generation_params: bool = _off("logging", "log each request's sampling settings")
    log_requests: bool = _off("logging", "log each request's headers, without keys, and its body")
    log_chat_completion_requests: bool = _off("logging", "the same, for chat requests only")

    model_dir: Path = _key(
        "model", values.path, Path("models"), "folder that holds model folders", also="plan eval join"
    )
    model_name: str | None = _key("model", str, None, "the same as MODEL")
    revision: str | None = _key("model", str, None, "branch, tag or commit of a Hugging Face model", also="plan join")
    inline_model_loading: bool = _off("model", "load the model that a request with the admin key names")
    idle_unload_seconds: float = _key("model", values.amount, 0, "unload an idle model until it is needed; 0 is off")
    stall_timeout: int | None = _key(
        "model", values.count, None, "seconds without progress before a restart; 120 if not set, or 1800 on a CPU"
    )
    use_dummy_models: bool = _off("model", "list dummy_model_names among the models")
    dummy_model_names: tuple[str, ...] = _key(
        "model", str, ("gpt-3.5-turbo",), "names that stand for the loaded model", "names"
    )
    use_as_default: tuple[str, ...] = _key(
        "model", values.key_name, (), "keys that also apply to models loaded later, such as cache_mode", "list"
    )

    max_seq_len: int | None = _planned(values.length, None, "most tokens in a prompt and its reply; -1: the model's")
    cache_size: int | Literal["auto"] | None = _planned(
        values.cache_size, None, "tokens of cache that all requests share; auto takes all the memory that is left"
    )
    cache_mode: CacheMode | None = _per_model(
        values.cache_mode,
        None,
        "FP16, Q8, Q6, Q4, or key and value bits such as 8,4",
        also="plan bench",
    )
    chunk_size: int | None = _planned(
        values.count, None, "most prompt tokens to read in one step; if not set, 2048 or what the context leaves"
    )
    max_batch_size: int | None = _planned(
        values.count, None, "most replies to generate at once; if not set, 32 or what the context leaves"
    )
    rope_scale: float = _planned(values.factor, 1.0, "linear RoPE scaling: positions are divided by it")
    rope_alpha: float | Literal["auto"] = _planned(
        values.factor_or_auto, 1.0, "NTK RoPE scaling: it raises the base; auto takes what max_seq_len needs"
    )
    rope_yarn: float = _planned(values.yarn_factor, 1.0, "YaRN's factor, such as 4 for four times the context")
    devices: tuple[str, ...] = _per_model(
        values.device, (), "devices to use, such as cuda:0,cuda:1 or cpu", "list", also="plan eval bench join"
    )
    gpu_split: tuple[float, ...] = _per_model(
        values.amount, (), "GB to use on each device, such as 20,24", "list", also="plan eval join"
    )
    gpu_split_auto: bool = _planned(values.switch, LoadOptions.gpu_split_auto, "spread over GPUs by free memory")
    autosplit_reserve: tuple[float, ...] = _per_model(
        values.amount,
        LoadOptions.autosplit_reserve,
        "MB that the automatic split leaves free on each GPU",
        "list",
        also="plan eval join",
    )
    gpu_layers: int | Literal["auto"] | None = _per_model(
        values.layers,
        None,
        "layers to put on GPUs, with the rest on the CPU; auto takes as many as fit",
        also="plan eval bench",
    )
    cpu_moe_offload_layers: int = _per_model(
        values.whole, 0, "layers whose experts stay on the CPU, from the first", also="plan eval bench"
    )
    tensor_parallel: bool = _planned(values.switch, False, "share every layer between the devices, for speed")
    tensor_parallel_timeout: float = _per_model(
        values.count, LoadOptions.tensor_parallel_timeout, "seconds after which a silent rank counts as stalled"
    )
    tensor_parallel_address: str | None = _key(
        "model", values.address, None, "this machine's HOST:PORT, where ranks on other machines join"
    )
    tensor_parallel_secret_file: Path = _key(
        "model",
        values.path,
        LoadOptions.tensor_parallel_secret_file,
        "file with the secret that ranks need to join",
        also="join",
    )
    tensor_parallel_remote_ranks: int = _per_model(values.whole, 0, "devices that other machines add with kodkod join")
    kernels: KernelChoice = _per_model(
        values.choice(*get_args(KernelChoice)),
        LoadOptions.kernels,
        "auto, tuned, portable or reference",
        also="plan eval bench",
    )
    int8_prefill: bool = _per_model(
        values.switch,
        LoadOptions.int8_prefill,
        "let a GPU multiply many rows by EXL3 weights in int8, where that is faster; it is slightly lossy",
        also="eval bench",
    )

    prompt_template: str | None = _per_model(str, None, "chat template to use instead of the model's default")
    template_vars_default: Mapping[str, Any] = _per_model(
        values.variables, {}, "template variables that a request may override", "variables"
    )
    template_vars_force: Mapping[str, Any] = _per_model(
        values.variables, {}, "template variables that override a request's", "variables"
    )
    force_enable_thinking: bool = _per_model(values.switch, False, "force the template variable enable_thinking on")
    reasoning: bool | None = _per_model(
        values.switch_or_auto, None, "return thoughts as reasoning_content; detected from the template if not set"
    )
    reasoning_start_token: str | None = _per_model(str, None, "text that opens thoughts; detected if not set", "text")
    reasoning_end_token: str | None = _per_model(str, None, "text that closes thoughts; detected if not set", "text")
    start_in_reasoning: Literal["auto", "always", "never"] = _per_model(
        values.choice("auto", "always", "never"), "auto", "whether a reply begins in thought: auto, always or never"
    )
    tool_calls_in_reasoning: bool = _per_model(values.switch, True, "recognize tool calls inside thoughts")
    reasoning_budget_tokens: int | None = _per_model(values.budget, None, "most tokens of thought; -1 is no limit")
    reasoning_budget_message: str | None = _per_model(str, None, "text that ends thoughts cut by the budget", "text")
    tool_format: str | None = _per_model(str.lower, None, "how the model writes tool calls; detected if not set")

    draft_mode: Literal["model", "ngram", "disabled", "mtp"] = _planned_draft(
        values.draft_mode,
        "model",
        "what guesses tokens ahead: model (a named one, or else lookup and any MTP head), mtp, ngram or disabled",
    )
    draft_model_dir: Path = _key(
        "draft_model", values.path, Path("models"), "folder that holds draft models", also="plan"
    )
    draft_model_name: str | None = _planned_draft(
        str, None, "a small model with the same vocabulary, under draft_model_dir"
    )
    draft_cache_mode: CacheMode = _planned_draft(values.cache_mode, Drafting.cache_mode, "the draft model's cache_mode")
    draft_rope_scale: float = _draft(values.factor, 1.0, "the draft model's rope_scale")
    draft_rope_alpha: float | Literal["auto"] = _draft(values.factor_or_auto, 1.0, "the draft model's rope_alpha")
    draft_rope_yarn: float = _draft(values.yarn_factor, 1.0, "the draft model's rope_yarn")
    draft_gpu_split: tuple[float, ...] = _planned_draft(
        values.amount, (), "GB for the draft model on each device", "list"
    )
    draft_num_tokens: int | None = _planned_draft(values.draft_length, None, "most tokens in a draft")
    dynamic_draft: bool = _draft(values.switch, Drafting.dynamic, "draft only as many tokens as is measured to pay")
    ngram_match_min: int = _draft(values.count, Drafting.match_min, "fewest tokens that an n-gram lookup must match")

    override_preset: str | None = _key("sampling", str, None, "sampler preset, by its name in sampler_overrides")

    lora_dir: Path = _key("lora", values.path, Path("loras"), "folder that holds LoRA folders", also="plan join")
    loras: tuple[tuple[str, float], ...] = _key(
        "lora",
        values.adapters,
        (),
        "LoRAs to apply, each NAME or NAME:SCALING",
        "adapters",
        per_model=True,
        also="plan",
    )

    embedding_model_dir: Path = _key("embeddings", values.path, Path("models"), "folder that holds embedding models")
    embedding_model_name: str | None = _key("embeddings", str, None, "embedding model to load at start")
    rerank_model_name: str | None = _key("embeddings", str, None, "cross-encoder in that folder to load at start")
    embeddings_device: Literal["cpu", "auto", "cuda"] = _key(
        "embeddings", values.choice("cpu", "auto", "cuda"), "cpu", "cpu, cuda, or auto for a GPU if there is one"
    )

    sysmem_kv_cache: float | None = _key(
        "memory",
        values.amount,
        None,
        "MB of system memory for what the cache evicts; 0 is off; a quarter of what is free if not set",
        also="plan",
    )
    sysmem_recurrent_cache: float | None = _key(
        "memory",
        values.amount,
        None,
        "MB of system memory for evicted recurrent states; half of sysmem_kv_cache if not set",
        also="plan",
    )

    disable_request_streaming: bool = _off("developer", "answer in one piece even when a request asks for a stream")

    @property
    def configured_tags(self) -> tuple[bool | None, str | None, str | None]:
        """Whether the model thinks, and between which tags, as far as that is set."""
        return self.reasoning, self.reasoning_start_token, self.reasoning_end_token

    @property
    def drafting(self) -> Drafting | None:
        name = self.draft_model_name if self.draft_mode == "model" else None
        if self.draft_mode == "disabled" or self.draft_num_tokens == 0:
            return None
        folder = self.draft_model_dir / name if name else None
        own = {item.name: getattr(self, key) for item in fields(Drafting) if (key := f"draft_{item.name}") in KEYS}
        own["head"] = "off" if name else {"model": "auto", "mtp": "required", "ngram": "off"}[self.draft_mode]
        return Drafting(
            folder, tokens=self.draft_num_tokens, dynamic=self.dynamic_draft, match_min=self.ngram_match_min, **own
        )

    def load_options(self, folder: Path) -> LoadOptions:
        shared = {item.name: getattr(self, item.name) for item in fields(LoadOptions) if item.name in KEYS}
        adapters = tuple(Adapter(self.lora_dir / name, scaling) for name, scaling in self.loras)
        unset = frozenset(name for name in ("cache_mode", "chunk_size", "cache_size") if shared[name] is None)
        given = {name: value for name, value in shared.items() if name not in unset}
        return LoadOptions(folder, adapters=adapters, draft=self.drafting, unset=unset, **given)


KEYS: dict[str, Key] = {item.name: item.metadata["key"] for item in fields(Settings)}


def keys_of(command: str) -> list[str]:
    """The keys that `kodkod COMMAND` has flags for, as `serve` has for all."""
    return [name for name, key in KEYS.items() if command in key.commands]


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")
