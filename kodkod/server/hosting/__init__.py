"""The models that the server has loaded, and their processes."""
