"""What layers know of tensor parallelism: shards and collectives."""
