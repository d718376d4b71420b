"""Settings that every test shares."""

import logging
import os

import pytest

# Where this is set, each of the many processes that tests start would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# The tests themselves fill the cores, so a load starts no compilers of its own.
os.environ.setdefault("MAX_JOBS", "1")

# A load times nothing and keeps to the standard ways. The tests of other candidates name them.
os.environ.setdefault("KODKOD_CANDIDATES", "standard")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates, with which a report would end the whole run on its way between processes."""
    report = yield
    report.sections = [(name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def log_level_restored():
    """`kodkod.cli.main` sets it for the process, which would change what later tests find in the log."""
    logger = logging.getLogger("kodkod")
    level = logger.level
    yield
    logger.setLevel(level)
