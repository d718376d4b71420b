"""The state that the routes share."""

import asyncio
from collections import defaultdict

from kodkod.server.generation.notices import Notices
from kodkod.server.generation.presets import Presets
from kodkod.server.hosting.catalog import Catalog
from kodkod.server.hosting.constraint_trials import Trials
from kodkod.server.hosting.embedding_host import EmbeddingHost
from kodkod.server.hosting.host import ModelHost
from kodkod.server.http.drain import Drain
from kodkod.server.monitoring.metrics import Metrics
from kodkod.settings.schema import Settings

_PREPARING = 8  # chats at once, and as many completions, so that a slow template leaves threads for the other routes


class Services:
    """The models, presets and counters of one server. Raises `KodkodError` if the configured preset is unusable."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.host = ModelHost()
        self.catalog = Catalog(settings)
        self.embeddings = EmbeddingHost(settings.stall_timeout)
        self.presets = Presets(settings.override_preset)
        self.notices = Notices()
        self.trials = Trials()
        self.preparing = defaultdict[object, asyncio.Semaphore](lambda: asyncio.Semaphore(_PREPARING))
        self.metrics = Metrics(self.host)
        self.drain = Drain()
