"""The blocks that only one family has."""
