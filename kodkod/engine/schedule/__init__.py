"""Which tokens each step computes, and which pages hold them. Nothing here imports torch.

Steps:

- A waiting request is admitted when there are pages for its whole prompt, and a spare page for each running sequence
  that can still grow. While a reply is under way, a CPU reads only 64 tokens of prompts in a step.
- A request that wants its prompt's logprobs skips prefix hits, because a cached position has no logits. A step scores
  at most 256 positions, which bounds the memory for logits. A prompt's last token is always computed, for its logits.
- A guided reply samples only once its `Negative` has the logits for the same token.
- Under LongRoPE, the first rows of the rotary tables are exchanged in place between steps, so the same graphs serve
  short and long sequences.
- `Scheduler.rewind` is the only way back from a settled span. It gives the sequence a new epoch, and results from an
  older one are dropped.

Pages:

- Page 0 is a dummy for padding. A full page enters the prefix index once the step that filled it has finished. The
  first page's key is made from the request's salt, which the server derives from its API key, and its LongRoPE factors.
- Eviction takes the page that has been idle longest, and the end of a prefix before its start.
- A request whose next page is being computed by another waits for it. So the copies of a prompt, or a burst of requests
  with one system prompt, compute their full pages once.

Windows and states:

- A sequence holds the pages of its window, and two more for cheap rewinds. A rewind past what it holds falls back to a
  point that every pool can serve, and recomputes from there.
- A prefill stops to leave a snapshot at the prompt's last full page, where a retry or the next turn begins, and where
  it parts from an earlier prompt, as after a shared system prompt. `StateSlots` describes the others.
"""
