"""Finding and downloading models on Hugging Face."""
