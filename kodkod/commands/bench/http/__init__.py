"""Timing a server over HTTP, without torch.

Prompts are new random words. A batch's prompts are sent once beforehand, so that a prefix cache starts the replies
together. Each asks for 128 tokens, and only the time in which all are running counts. A cell is skipped if the server
queues part of the batch, or a reply has under 5 tokens. Without `usage`, chunks may be counted, with a note. A server
that refuses `ignore_eos` or the default long context is asked without it, or for less.
"""
