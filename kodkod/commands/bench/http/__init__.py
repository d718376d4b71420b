"""Timing a server over HTTP, without torch."""
