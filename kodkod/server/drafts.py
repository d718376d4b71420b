"""Which draft a model's settings come to. Configs carry these keys from TabbyAPI, stale ones among them."""

import logging
from dataclasses import replace

from kodkod.engine.folder import check_folder, read_config
from kodkod.engine.models.families import read_architecture
from kodkod.errors import KodkodError
from kodkod.server.settings import Settings

logger = logging.getLogger(__name__)


def usable_draft(settings: Settings, *, requested: bool) -> Settings:
    """Without a draft model that is not used. One that is missing or cannot run is an error only if a load request
    named it."""
    mode, name = settings.draft_mode, settings.draft_model_name
    if mode == "mtp":
        logger.warning(
            "draft_mode is mtp, which has no effect in kodkod: multi-token prediction heads are not loaded. "
            "Use ngram, or model with a draft_model_name."
        )
    elif name and mode != "model":
        logger.warning("draft_model_name has no effect, since draft_mode is %s. Set that to model.", mode)
    drafting = settings.drafting
    if drafting is None or drafting.folder is None:
        return replace(settings, draft_model_name=None)
    try:
        check_folder(drafting.folder)
        read_architecture(read_config(drafting.folder), str(drafting.folder))
    except KodkodError as error:
        if requested:
            raise KodkodError(f"The draft model '{name}' cannot be used. {error}") from error
        logger.error("The draft model '%s' cannot be used, so the model is loaded without it. %s", name, error)
        return replace(settings, draft_model_name=None)
    return settings
