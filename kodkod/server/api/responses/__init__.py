"""OpenAI's Responses API, without its store."""
