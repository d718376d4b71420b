"""The state that the routes share."""

from dataclasses import dataclass

from kodkod.server.api.notices import Notices
from kodkod.server.api.presets import Presets
from kodkod.server.catalog import Catalog
from kodkod.server.drain import Drain
from kodkod.server.embedding_host import EmbeddingHost
from kodkod.server.host import Host
from kodkod.server.metrics import Metrics
from kodkod.server.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    host: Host
    catalog: Catalog
    embeddings: EmbeddingHost
    presets: Presets
    notices: Notices
    metrics: Metrics
    drain: Drain

    @classmethod
    def of(cls, settings: Settings) -> "Services":
        """Raises `KodkodError` if the configured preset is missing or damaged."""
        host, presets = Host(), Presets(settings.override_preset)
        embeddings = EmbeddingHost(settings.stall_timeout)
        return cls(settings, host, Catalog(settings), embeddings, presets, Notices(), Metrics(host), Drain())
