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

The scheduler fills a step in this order:

1. One token for each sequence that is generating, so that a long prompt does not stall the replies under way.
2. Chunks of the prompts that are being read, oldest first.
3. Waiting requests, in order of arrival, once the cache has pages for the whole prompt.

Pages for a reply are taken as it grows, since most replies end long before their limit. When none is left, the youngest
sequence is preempted: it gives up its pages and waits at the head of the queue.

Window layers and recurrent states have pools of their own, with the same keys. To go on after a page, a sequence needs
the window that ends there, or a *snapshot* of the state there. A prefix hit is the longest that every pool can serve.

A full page enters the prefix index under a hash of its tokens and of the previous page's key. It is never written
again, so sequences share it without copying. When no one holds it, it counts as free, but stays in the index until it
is evicted to the second tier. There `host_pages.py` finds it again, and a thread of `engine/tier/` copies it on a
stream of its own.
"""
