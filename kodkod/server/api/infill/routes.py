"""The route `/infill`."""

from fastapi import Request, Response

from kodkod.server.api.infill.replies import ChosenFields, InfillDialect, InfillPiece, InfillReply, InfillWriter
from kodkod.server.api.infill.request import InfillBody, prepare_infill
from kodkod.server.api.respond import respond
from kodkod.server.api.routes import Routes
from kodkod.server.services import Services


def infill_routes(routes: Routes, services: Services) -> None:
    reply = InfillReply | ChosenFields

    @routes.add(
        "POST", "/infill", "Fill in the middle", reply=reply, event=InfillPiece | reply, dialect=InfillDialect()
    )
    async def infill(request: Request, body: InfillBody) -> Response:
        return await respond(request, services, body, prepare_infill, InfillWriter)
