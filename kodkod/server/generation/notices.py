"""Warnings about requests, which would flood the log if each request gave them."""

import logging

logger = logging.getLogger(__name__)

MAX_NOTICES = 256
MAX_UNKNOWN_FIELDS = 64


class Notices:
    """Logs each warning once. Clients choose some of the words, so the number of warnings is bounded."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._unknown: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and len(self._given) < MAX_NOTICES:
            self._given.add(message)
            logger.warning("%s This is logged only once.", message)

    def unknown_field(self, name: str) -> None:
        """Warn of an unknown field. These have their own bound, so that made-up names cannot crowd out the rest."""
        if (name := name[:60]) not in self._unknown and len(self._unknown) < MAX_UNKNOWN_FIELDS:
            self._unknown.add(name)
            logger.warning("The request field %r is not known, and was ignored. This is logged only once.", name)
