"""Tokenizers built from the keys of a GGUF file."""
