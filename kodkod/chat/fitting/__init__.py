"""Fits a request to what its chat template can take."""
