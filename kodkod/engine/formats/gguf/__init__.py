"""GGUF's block types."""
