"""Every setting, described once. config.yml, TABBY_* variables and flags are all read through this schema.

It uses only the standard library, so that the command line can be built where the web packages are missing.
"""

# ruff: noqa: RUF009 (_key returns a dataclass field)

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from kodkod.engine.types import CacheMode, KernelChoice, LoadOptions
from kodkod.errors import KodkodError

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def _switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise KodkodError(f"'{text}' is neither true nor false.")
    return _TRUTH[text.lower()]


def _amount(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not math.isfinite(float(text)):
        raise KodkodError(f"'{text}' is not a number of 0 or more. Write it without a unit, such as 23.5.")
    return float(text)


def _count(text: str, advice: str = "Use 1 or more, in digits only.") -> int:
    if not re.fullmatch(r"\d{1,12}", text) or int(text) == 0:
        raise KodkodError(f"'{text}' is not a positive whole number. {advice}")
    return int(text)


def _length(text: str) -> int | None:
    return None if text == "-1" else _count(text, "Use a number of tokens such as 8192, or -1 for the model's own.")


def _port(text: str) -> int:
    if not re.fullmatch(r"\d{1,5}", text) or int(text) > 65535:
        raise KodkodError(f"'{text}' is not a port. Use 1 to 65535, or 0 for any free one.")
    return int(text)


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise KodkodError(f"'{text}' starts with a home directory that does not exist. Give the full path.") from error


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text.lower()):
        raise KodkodError(f"'{text}' is not a device. Use cpu, cuda:0, cuda:1 and so on.")
    return text.lower()


def _kernels(text: str) -> str:
    if text.lower() not in get_args(KernelChoice):
        raise KodkodError(f"'{text}' is not a choice of kernels. Use one of {', '.join(get_args(KernelChoice))}.")
    return text.lower()


@dataclass(frozen=True)
class Key:
    """Where a setting lives, and how its text becomes a value."""

    section: str
    parse_item: Callable[[str], Any]
    help: str
    shape: Literal["single", "switch", "list"]

    def parse(self, text: str) -> Any:
        if self.shape == "list":
            return tuple(self.parse_item(item) for item in re.findall(r"[^\s,\[\]'\"]+", text))
        return self.parse_item(text.strip())

    def accepts(self, text: str) -> bool:
        try:
            self.parse(text)
        except KodkodError:
            return False
        return True


def _key(
    section: str, parse: Callable[[str], Any], default: Any, help: str, shape: Literal["single", "list"] = "single"
) -> Any:
    return field(default=default, metadata={"key": Key(section, parse, help, "switch" if parse is _switch else shape)})


@dataclass(frozen=True)
class Settings:
    """Flat, because a key's name is also its flag and so must be unique across sections."""

    host: str = _key("network", str, "127.0.0.1", "address to listen on; 0.0.0.0 serves other machines too")
    port: int = _key("network", _port, 5000, "port to listen on; 0 takes any free one")
    disable_auth: bool = _key("network", _switch, False, "answer requests that carry no API key")
    sse_ping_interval: float = _key("network", _amount, 15, "seconds between keep-alive comments in a stream; 0 is off")

    model_dir: Path = _key("model", _path, Path("models"), "folder that holds model folders")
    model_name: str | None = _key("model", str, None, "the same as MODEL")
    revision: str | None = _key("model", str, None, "branch, tag or commit of a Hugging Face model")
    prompt_template: str | None = _key("model", str, None, "chat template to use instead of the model's default")
    max_seq_len: int | None = _key("model", _length, None, "most tokens in a prompt and its reply; -1 is the model's")
    cache_size: int | None = _key("model", _count, None, "tokens of cache that all requests share")
    cache_mode: CacheMode = _key(
        "model", CacheMode.parse, LoadOptions.cache_mode, "FP16, Q8, Q6, Q4, or key and value bits such as 8,4"
    )
    chunk_size: int = _key("model", _count, LoadOptions.chunk_size, "most prompt tokens to read in one step")
    max_batch_size: int = _key("model", _count, LoadOptions.max_batch_size, "most replies to generate at once")
    devices: tuple[str, ...] = _key("model", _device, (), "devices to use, such as cuda:0,cuda:1 or cpu", "list")
    gpu_split: tuple[float, ...] = _key("model", _amount, (), "GB to use on each device, such as 20,24", "list")
    gpu_split_auto: bool = _key("model", _switch, LoadOptions.gpu_split_auto, "spread over GPUs by their free memory")
    autosplit_reserve: tuple[float, ...] = _key(
        "model", _amount, LoadOptions.autosplit_reserve, "MB that the automatic split leaves free on each GPU", "list"
    )
    kernels: KernelChoice = _key("model", _kernels, LoadOptions.kernels, "auto, tuned, portable or reference")

    def load_options(self, folder: Path) -> LoadOptions:
        shared = {item.name: getattr(self, item.name) for item in fields(LoadOptions) if item.name in KEYS}
        return LoadOptions(folder, **shared)


KEYS: dict[str, Key] = {item.name: item.metadata["key"] for item in fields(Settings)}


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")
