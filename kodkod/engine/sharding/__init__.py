"""What layers know of tensor parallelism: shards and collectives.

A layer ends in a `Join`, which does nothing on one device, so there is no second forward pass. Its parts are cut so:

    attention and its cache   by KV head, with remainders going to each rank in turn. Ranks that share one each hold it
    MLP                       by inner feature
    experts                   whole, with every rank routing
    delta-net                 by key head, or else by value head
    embedding and head        by token
    EXL3                      in multiples of 128. A block on an edge is held by both neighbours
    down_proj                 in EXL2 and act-order GPTQ by whole groups, with each rank getting its part of each width
    o_proj                    in those by output, after a gather, since its groups mix all heads

A rank copies only its shard, but the system reads all of a tensor whose shard is scattered.
"""
