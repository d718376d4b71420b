"""Reranking, as Cohere, Jina and Open WebUI ask for it."""
