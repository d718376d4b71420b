"""The server's own OpenAPI description."""
