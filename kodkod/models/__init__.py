"""Model families, which describe their layers as specs. Importing this package does not import torch."""
