from tests.engine.workers import processes, wait  # noqa: F401
