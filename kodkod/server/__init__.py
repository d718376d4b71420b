"""The HTTP server. It imports nothing here, so that `chat` is usable without the web packages."""
