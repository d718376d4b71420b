"""The state that the routes share."""

from dataclasses import dataclass

from kodkod.server.generation.notices import Notices
from kodkod.server.generation.presets import Presets
from kodkod.server.hosting.catalog import Catalog
from kodkod.server.hosting.embedding_host import EmbeddingHost
from kodkod.server.hosting.host import ModelHost
from kodkod.server.http.drain import Drain
from kodkod.server.monitoring.metrics import Metrics
from kodkod.settings.schema import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    host: ModelHost
    catalog: Catalog
    embeddings: EmbeddingHost
    presets: Presets
    notices: Notices
    metrics: Metrics
    drain: Drain

    @classmethod
    def of(cls, settings: Settings) -> "Services":
        """Raises `KodkodError` if the configured preset is missing or damaged."""
        host, presets = ModelHost(), Presets(settings.override_preset)
        embeddings = EmbeddingHost(settings.stall_timeout)
        return cls(settings, host, Catalog(settings), embeddings, presets, Notices(), Metrics(host), Drain())
