from tests.engine.process.workers import (
    processes,  # noqa: F401
    wait,  # noqa: F401
)
