"""Which draft a model's settings come to."""

import logging
from dataclasses import replace

from kodkod.checkpoint.folder import check_folder, read_config
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.settings.schema import Settings

logger = logging.getLogger(__name__)


def usable_draft(settings: Settings) -> Settings:
    """The settings without a draft model that is not used. One that is missing or cannot run is an error."""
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
        raise KodkodError(f"The draft model '{name}' cannot be used. {error} Or remove draft_model_name.") from error
    return settings
