"""The body of `/infill`, and the generation that it asks for."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, PrivateAttr

from kodkod.protocol import limits
from kodkod.protocol.types import Request
from kodkod.server.api.infill.lines import LineLimits
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.completions import for_infill, infill_of
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.request import request_template
from kodkod.server.generation.sampler_fields import at_most
from kodkod.server.generation.stopping import StoppableGeneration
from kodkod.server.generation.unsupported import review
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError
from kodkod.text.infill import InfillPrompt

_USUAL_REPLY = 256  # tokens that are kept free where the request sets no limit


class ExtraFile(BaseModel):
    filename: str = "snippet"
    text: str


class InfillBody(GenerationBody):
    input_prefix: str = ""
    prompt: str = ""  # the current line, up to the cursor
    input_suffix: str = ""
    input_extra: Annotated[list[ExtraFile], Field(fail_fast=True), at_most(limits.MESSAGES)] = Field(default=[])
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[list[str], Field(fail_fast=True), at_most(limits.FIELDS)] = Field(default=[])

    # These have no effect.
    samplers: Any = None
    t_max_prompt_ms: Any = None

    _reads_only: bool = PrivateAttr(False)

    def model_post_init(self, context: Any) -> None:
        self._reads_only = self.max_tokens == 0  # as it was sent, whatever a preset then makes of it

    @property
    def reads_only(self) -> bool:
        """Whether the prompt is only read into the cache."""
        return self._reads_only


class InfillGeneration(StoppableGeneration):
    def __init__(self, model: ServedModel, prompt: InfillPrompt, template: Request, lines: LineLimits) -> None:
        super().__init__(model, prompt.tokens, template, 1, lines)
        self.truncated = prompt.truncated


def prepare_infill(body: InfillBody, model: ServedModel, notices: Notices) -> InfillGeneration:
    review(body.unread(), notices)
    for name, asked in (("n", body.n > 1), ("logprobs", body.logprobs or body.top_logprobs)):
        if asked:
            raise ApiError(400, f"/infill has no {name}. Send suffix to /v1/completions for that.", param=name)
    infill, context = infill_of(model, "input_suffix"), model.engine.info.max_seq_len
    request = for_infill(request_template(body, model, notices, scored=False), infill, model)
    room = context - min(request.max_tokens or _USUAL_REPLY, context // 2)
    if body.reads_only:
        request = replace(request, max_tokens=0, min_tokens=0)
    if (keep := body.truncate_prompt_tokens or 0) > 0:
        room = min(room, keep)
    files = [(file.filename, file.text) for file in body.input_extra]
    prompt = infill.prompt(body.input_prefix + body.prompt, body.input_suffix, room, body.add_bos_token, files)
    return InfillGeneration(model, prompt, request, LineLimits(body.n_indent, body.t_max_predict_ms / 1000))
