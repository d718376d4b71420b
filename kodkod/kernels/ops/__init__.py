"""The types and interfaces of each operation, which every backend implements."""
