"""From logits to tokens and logprobs, in batches, on the device that holds the logits."""
