"""Warnings about requests, which would flood the log if each request gave them."""

import logging

logger = logging.getLogger(__name__)

MAX_NOTICES = 256
MAX_UNKNOWN_FIELDS = 64


class Notices:
    """Each is logged once. Clients choose some of their words, so their number is bounded."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._unknown: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and len(self._given) < MAX_NOTICES:
            self._given.add(message)
            logger.warning("%s This is logged only once.", message)

    def unknown_field(self, name: str) -> None:
        """These are counted apart, so that made-up names cannot use up the others."""
        if (name := name[:60]) not in self._unknown and len(self._unknown) < MAX_UNKNOWN_FIELDS:
            self._unknown.add(name)
            logger.warning("The request field %r is not known, and was ignored. This is logged only once.", name)
