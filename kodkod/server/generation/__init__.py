"""From a request's body to the engine's requests and back to deltas, for every dialect."""
