"""From logits to tokens and logprobs, in batches, on the device that holds the logits.

To add a sampler:

1. Add a `Sampling` field in `protocol/types.py`, with its range, and its neutral value as the default.
2. Write a function in `engine/sampling/transforms.py`, from scores and parameter columns to scores. Each row's best
   score is 0 and must stay so. Leave at least one token, and read no tensor on the host.
3. Put a `Transform` in `SAMPLERS` (`engine/sampling/table.py`), in running order, with a value of each field for the
   warm-up. It runs on the rows whose first field is not neutral.
4. Add a field of the same name, with any aliases, to `server/generation/sampler_fields.py`. Requests and presets then
   take it. If `server/generation/unsupported.py` refuses that name, remove it there.
5. Add the formula to `tests/engine/sampling/formulas.py`, and values to `COMPANIONS` in
   `tests/engine/sampling/test_sampling.py`.
6. Describe it in docs/reference/sampling.md and docs/reference/api.md.

A sampler with state, such as DRY or Mirostat, is called from `engine/sampling/sampler.py` instead, and must be switched
on in `engine/sampling/warmup.py`. If it depends on earlier tokens, it must heed `Ahead.guesses`, or drafts would change
its replies.
"""
