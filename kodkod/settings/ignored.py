"""TabbyAPI's keys that have no effect here, and the names that its keys used to have."""

from dataclasses import dataclass

from kodkod.errors import KodkodError
from kodkod.settings import values
from kodkod.settings.schema import ValueShape

RENAMED = {
    "prompt": "log_prompt",
    "generation_params": "log_generation_params",
    "requests": "log_requests",
    "embeddings_model_dir": "embedding_model_dir",
    "embeddings_model_name": "embedding_model_name",
}


@dataclass(frozen=True)
class IgnoredKey:
    """A key of TabbyAPI's that kodkod does not apply."""

    section: str
    reason: str
    harmless: tuple[object, ...] = ()  # values that ask for nothing that kodkod does not do
    shape: ValueShape = "single"
    changes_replies: bool = False  # then any other value is refused, and not merely warned of

    def asks_for_something(self, given: object) -> bool:
        try:
            return any(self._meaning(word) not in self.harmless for word in values.words(given))
        except KodkodError:
            return True

    def _meaning(self, word: str) -> object:
        if self.shape == "switch":
            return values.TRUTH.get(word.lower())
        return word.lower() if (number := values.number(word)) is None else number


def _switch(section: str, reason: str, *harmless: bool) -> IgnoredKey:
    return IgnoredKey(section, reason, harmless or (False,), "switch")


def _refused(reason: str) -> IgnoredKey:
    return IgnoredKey("model", reason, changes_replies=True)


_PAGES = "a reply always takes cache pages as it grows"
_ALLOCATOR = "choose torch's allocator with the variable PYTORCH_CUDA_ALLOC_CONF"
_SEQ = "the log goes to the console only"
_LAUNCHER = "install and update with ./install.sh"

IGNORED = {
    "api_servers": IgnoredKey("network", "OpenAI's API and Kobold's are always served", ("oai", "kobold"), "list"),
    "disable_fetch_requests": _switch("network", "a request's URLs are never fetched", False, True),
    "reasoning_parser": _switch("network", "thoughts are detected; see 'reasoning' under 'model:'"),
    "log_console_width": IgnoredKey("logging", "log lines are not wrapped"),
    "backend": IgnoredKey("model", "one engine loads every format", ("auto",)),
    "vision": _switch("model", "vision comes later"),
    "tensor_parallel_backend": IgnoredKey("model", "GPUs always exchange through NCCL", ("native", "nccl")),
    "override_base_seq_len": _refused("the context is set by max_seq_len, and its scaling by rope_alpha"),
    "output_chunking": _switch("model", _PAGES, True),
    "disable_output_chunking": _switch("model", _PAGES),
    "harmony": _switch("model", "the format is detected; 'tool_format: harmony' forces it"),
    "muse_glimmer": _switch("model", "the format is detected; 'tool_format: muse_glimmer' forces it"),
    "reasoning_suppress_header": _refused("thoughts are returned as the model writes them"),
    "low_mem": _switch("model", "lower chunk_size or cache_size to save memory"),
    "no_flash_attention": _switch("model", "attention uses kodkod's own kernels; see the key 'kernels'"),
    "use_cfg": _switch("model", "a request's guidance_scale needs no setting", False, True),
    "fasttensors": _switch("model", "there is one way to read weights"),
    "num_experts_per_token": _refused("the number is num_experts_per_tok in the model's config.json"),
    "cuda_malloc_async": _switch("memory", _ALLOCATOR),
    "cuda_malloc_backend": _switch("developer", _ALLOCATOR),
    "unsafe_launch": _switch("developer", "there is no ExLlama version to check"),
    "uvloop": _switch("developer", "the server runs on asyncio's own loop"),
    "realtime_process_priority": _switch("developer", "start kodkod with 'nice' to change its priority"),
    "seqlog": _switch("developer", _SEQ),
    "seqlog_server_url": IgnoredKey("developer", _SEQ, ("http://localhost:5341",)),
    "seqlog_api_key": IgnoredKey("developer", _SEQ),
    # These are flags of TabbyAPI's start script, and belong to no section.
    "gpu_lib": IgnoredKey("", _LAUNCHER),
    "update_deps": _switch("", _LAUNCHER),
    "update_repository": _switch("", _LAUNCHER),
    "force_reinstall": _switch("", _LAUNCHER),
    "nowheel": _switch("", _LAUNCHER),
}

SHORT_FLAGS = {"-ud": "--update-deps", "-ur": "--update-repository", "-fr": "--force-reinstall", "-nw": "--nowheel"}
