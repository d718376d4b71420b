"""Warnings about requests, which would flood the log if each request gave them."""

import logging

logger = logging.getLogger(__name__)

MAX_NOTICES = 256


class Notices:
    """Each is logged once. Clients choose the field names in them, so their number is bounded."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and len(self._given) < MAX_NOTICES:
            self._given.add(message)
            logger.warning("%s This is logged only once.", message)
