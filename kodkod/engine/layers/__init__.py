"""The parts of a decoder. Each has a spec (from the config), a stored form (from headers) and a loaded form."""
