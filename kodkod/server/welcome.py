"""What the server prints once it is ready: the address, the keys or their file, and a command to try."""

import json
import logging
import shlex
from contextlib import suppress

from kodkod.server.hosting.catalog import model_names
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.keys import KeyFile
from kodkod.server.services import Services
from kodkod.terminal import is_watched, show

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 10


def welcome(services: Services, url: str, key_file: KeyFile | None) -> None:
    if services.settings.log_format == "json":  # a collector reads this, so it gets no keys
        model = services.host.model
        logger.info("Serving %s at %s/v1", model.name if model else "no model", url)
    else:
        with suppress(OSError):  # a full disk under the log
            show(_text(services, url, key_file))


def _text(services: Services, url: str, key_file: KeyFile | None) -> str:
    model, names = services.host.model, model_names(services.settings.model_dir)
    route, body = _first_request(model) if model else ("model/load", {"model_name": next(iter(names), "NAME")})
    curl = ["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json"]
    reason = "it ran out of memory" if services.host.out_of_memory else "none is named"
    lines = ["", f"Serving {model.name}" if model else f"Serving with no model loaded, as {reason}"]
    if model is None:
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        lines.append(f"  Models:     {shown or 'none yet; see kodkod download --help'}")
    lines.append(f"  URL:        {url}/v1")
    if key_file is None:
        lines.append("  API key:    none needed")
    elif is_watched() and (keys := key_file.keys()).api + keys.admin:
        lines += [f"  API key:    {key}" for key in keys.api] + [f"  Admin key:  {key}" for key in keys.admin]
        lines.append(f"  The keys are kept in {key_file.path.absolute()}")
        curl += ["-H", f"Authorization: Bearer {(keys.api + keys.admin)[0 if model else -1]}"]
    else:  # logs are kept, and shared
        lines.append(f"  The keys are kept in {key_file.path.absolute()}")
        lines.append(f"  Put its {'api_key' if model else 'admin_key'} in place of KEY below.")
        curl += ["-H", "Authorization: Bearer KEY"]
    curl += ["-d", json.dumps(body)]
    return "\n".join([*lines, "", "Try it:", f"  {shlex.join(curl)}", ""])


def _first_request(model: ServedModel) -> tuple[str, dict[str, object]]:
    if model.template and not model.template.syntax_fault():
        question = {"role": "user", "content": "What is the capital of France?"}
        return "chat/completions", {"messages": [question], "max_tokens": 40, "temperature": 0}
    return "completions", {"prompt": "The capital of France is", "max_tokens": 40, "temperature": 0}
