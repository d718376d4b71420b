"""Tensor parallelism: a process for each device, each with a shard of every layer.

Rank 0 is the engine. Tensors travel through torch.distributed, and everything else over a socket to each other rank.
"""
