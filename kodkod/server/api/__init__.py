"""The HTTP dialects: wire types and translation only."""
