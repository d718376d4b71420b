"""Embeddings and reranking by sentence-transformers models, which run in a process of their own."""
