"""Latent attention on both Triton backends. `ops.latent` has the mathematics."""
