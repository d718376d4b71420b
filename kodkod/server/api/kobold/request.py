"""The body of a KoboldAI generation, and the prompt that it makes."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, model_validator

from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.generation import EncodedPrompt, Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.request import request_template
from kodkod.server.generation.sizes import check_copies, kept_tokens, prompt_tokens
from kodkod.server.generation.stopping import StoppableGeneration, Stopper
from kodkod.server.generation.unsupported import review
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError

_NO_EFFECT = frozenset({"quiet", "use_story", "use_memory", "use_authors_note", "use_world_info"})
_REPLY_SHARE = 4  # a reply without a usable limit gets one part in so many of a context that is cut


class KoboldBody(GenerationBody):
    prompt: str
    memory: str = ""
    max_context_length: int = Field(0, ge=0)
    genkey: str = ""
    singleline: bool = False
    trim_stop: bool = True
    bypass_eos: bool = False
    render_special: bool = False

    # These have no effect.
    sampler_order: Annotated[list[int], Field(fail_fast=True)] = Field(default=[])
    rep_pen_slope: float = 1

    _stopper: Stopper = PrivateAttr(default_factory=Stopper)

    @model_validator(mode="before")
    @classmethod
    def _read_phrases(cls, sent: Any) -> Any:
        """KoboldCpp's `banned_tokens` are phrases. TabbyAPI's are ids."""
        banned = sent.get("banned_tokens") if isinstance(sent, dict) else None
        if not (banned and isinstance(banned, list) and isinstance(banned[0], str)) or sent.get("bad_words"):
            return sent
        return {name: value for name, value in sent.items() if name != "banned_tokens"} | {"bad_words": banned}

    @property
    def stopper(self) -> Stopper:
        return self._stopper

    def watch(self, stopper: Stopper) -> None:
        self._stopper = stopper


def prepare_kobold(body: KoboldBody, model: ServedModel, notices: Notices) -> Generation:
    review({name: value for name, value in body.unread().items() if name not in _NO_EFFECT}, notices)
    if body.stream and body.n > 1:
        raise ApiError(400, "A stream holds one reply. Send n to /api/v1/generate.", param="n")
    translated = {
        "stop": [*body.stop, "\n"] if body.singleline else body.stop,
        "include_stop_str_in_output": body.include_stop_str_in_output or not body.trim_stop,
        "skip_special_tokens": body.skip_special_tokens or not body.render_special,
        "logprobs": False,  # KoboldCpp has them on a route of their own
        "top_logprobs": 0,
    }
    request = request_template(body.model_copy(update=translated), model, notices, scored=False)
    size = min(body.max_context_length or model.engine.info.max_seq_len, model.engine.info.max_seq_len)
    tokens = _prompt(body, model, size, request.max_tokens)[-(kept_tokens(body, model) or 0) :]
    most = min(request.max_tokens or size, max(size - len(tokens), 1))
    request = replace(request, max_tokens=most, min_tokens=min(request.min_tokens, most), ignore_eos=body.bypass_eos)
    check_copies([EncodedPrompt(tokens)], request, body.n)
    return StoppableGeneration(model, tokens, request, body.n, body.stopper)


def _prompt(body: KoboldBody, model: ServedModel, size: int, reply: int | None) -> tuple[int, ...]:
    """The memory and the prompt. The prompt's start is cut until they leave room for the reply within `size`."""
    whole = prompt_tokens(model, body.memory + body.prompt, body.add_bos_token, "prompt", size)
    room = size - (reply if reply and reply < size else max(size // _REPLY_SHARE, 1))
    if len(whole) <= (room if reply else size - 1):
        return whole
    head = prompt_tokens(model, body.memory, body.add_bos_token, "memory")
    if len(head) < room:
        return head + whole[len(head) - room :]
    if len(whole) < size:  # the reply gets what is left
        return whole
    message = (
        f"The prompt is too long: the {len(head)} tokens of the memory and the {size - room} of the reply fill the "
        f"maximum context length of {size} tokens. Shorten the memory, lower max_length, or raise max_context_length."
    )
    raise ApiError(400, message, param="memory", code="context_length_exceeded")
