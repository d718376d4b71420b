"""GGUF files, presented with the config and the tensor names that transformers uses."""
