"""The rerank routes. A cross-encoder scores the documents if one is loaded, and otherwise the language model."""

from fastapi import Request, Response

from kodkod.embeddings.messages import QueryTooLong
from kodkod.server.api.embedding import outcome_of
from kodkod.server.api.rerank.judge import JudgingBody, JudgingWriter, prepare_judging
from kodkod.server.api.rerank.shapes import RerankBody, Reranked, reranked
from kodkod.server.api.respond import respond
from kodkod.server.api.routes import Routes
from kodkod.server.hosting.catalog import check_reranker_name
from kodkod.server.hosting.embedding_host import EmbeddingModel
from kodkod.server.http.admission import claims_of
from kodkod.server.http.body import json_reply
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services

_SUMMARY = "Order documents by how well they answer a query"


def rerank_routes(routes: Routes, services: Services) -> None:
    async def rerank(request: Request, body: RerankBody) -> Response:
        body.refuse_unsupported()
        claims_of(request.scope).places.resize(1)
        reranker = await services.embeddings.running_reranker()
        check_reranker_name(services.settings.embedding_model_dir, body.model, reranker.folder if reranker else None)
        if reranker is None:
            claims_of(request.scope).places.resize(0)  # or its own place could be the one that fills the queue
            return await respond(request, services, JudgingBody.of(body), prepare_judging, JudgingWriter)
        return await _cross_encoded(request, body, reranker)

    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        routes.add("POST", path, _SUMMARY, reply=Reranked)(rerank)


async def _cross_encoded(request: Request, body: RerankBody, reranker: EmbeddingModel) -> Response:
    if body.instruction:
        message = f"{reranker.name} takes no instruction. Put it in the query, and leave instruction out."
        raise ApiError(400, message, param="instruction")
    job = reranker.embedder.score(body.query, body.documents, body.max_tokens_per_doc)
    scored = await outcome_of(request, reranker.embedder, job, "rerank_failed")
    if isinstance(scored, QueryTooLong):
        message = f"The query leaves no room for a document in the {scored.limit} tokens that {reranker.name} reads."
        raise ApiError(400, f"{message} Shorten it.", param="query", code="context_length_exceeded")
    request.state.summary = f"{len(body.documents)} documents, {scored.tokens} tokens"
    return await json_reply(request, lambda: reranked(body, reranker.name, scored.scores, scored.tokens))
