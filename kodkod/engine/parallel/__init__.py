"""Tensor parallelism: a process for each device, each with a shard of every layer.

Rank 0 is the engine. Tensors travel through torch.distributed, and everything else over a socket to each other rank.

- Activations and token ids travel inside the graphs, since with overlap the new tokens are only on rank 0's device.
- Orders, votes, logs and heartbeats take the sockets, since a collective cannot say who is missing, and would time out
  when idle.
- All ranks must call the same collectives in order. So they vote before keeping a graph or an adapter, and an exception
  ends them all.
- Each rank measures only its own card, since asking about another would put a CUDA context on it.
"""
