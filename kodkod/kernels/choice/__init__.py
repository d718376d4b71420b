"""Lets the card choose among several ways to run an operation."""
