from tests.server.conftest import empty_working_directory, engines  # noqa: F401
