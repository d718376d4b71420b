"""The models that the server has loaded, and their processes.

An unload does not wait for leases. Once a load has begun it is a task of its own, which no disconnect cancels, and the
old worker has exited before the new one starts.

An idle model, or one that a failed load displaced, is *asleep*: its worker is gone, but its tokenizer, template and
settings stay, and the next lease starts a worker.
"""
