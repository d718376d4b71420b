"""OpenAI's completions, chat completions and embeddings."""
