"""Text embeddings from a sentence-transformers model, which runs in a process of its own."""
