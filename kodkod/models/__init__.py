"""Model families, and the model that their layers add up to. Importing this package does not import torch."""
