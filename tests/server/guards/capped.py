"""`kodkod serve` with scripted engines, in a process that cannot take much memory or CPU time."""

import resource

from tests.server.fake_engines import FakeEngines  # isort: split

from kodkod.cli import main
from kodkod.server.hosting import host

MEMORY = 1536 * 2**20  # of address space
SECONDS = 120

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    host.EngineClient = FakeEngines()
    raise SystemExit(main())
