"""A model's files: finding them in a folder, and reading their headers and tensors."""
