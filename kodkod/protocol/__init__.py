"""What the server and the engine exchange, and its limits."""
