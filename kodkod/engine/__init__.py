"""The inference engine. It imports nothing here, so that the server can use its types without loading torch."""
