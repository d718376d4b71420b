"""An OpenAI-compatible inference server for quantized language models."""
