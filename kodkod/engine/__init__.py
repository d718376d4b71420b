"""The inference engine. It imports nothing here, so that the server can use its types without loading torch.

On a GPU, the host handles one step's results while the device runs the next. `Engine.step` does this:

1. Plan step N+1 and launch its forward pass. The tokens that step N sampled are read on the device.
2. Wait for step N's tokens, which is the only host sync, and turn them into events.
3. Launch the sampling of step N+1.

Sampling comes last so that it can depend on every earlier token, as the penalties do. A sequence that ends has one more
forward pass in flight, whose result is dropped.

Overlap does not change the tokens. It is off if any layer is on a CPU, which needs each sampled token at once. A step
with drafts needs the last token on the host, so it overlaps neither neighbour. Qwen4's n-grams are looked up on the
host, which then also waits in mid-step.
"""
