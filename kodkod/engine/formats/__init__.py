"""Weight formats: a file for each, and a row in `registry.py`."""
