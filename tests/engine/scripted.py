"""Models whose output a test decides, and ways to drive an engine."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Transformer
from kodkod.protocol.types import PAGE_SIZE, Failed, Finished, LoadOptions, ModelInfo, Output, PromptScored, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny

GREEDY = Sampling(temperature=0.0)


class ScriptedSegment:
    """Keeps token ids in a paged cache. A row's logits are `script(context)`, with the context read from the pages.

    So a wrong slot, table, length or carried token changes the output. The script returns logits or a token to favour.
    """

    device = torch.device("cpu")
    capturable = on_cpu_backend = reads_tokens = False
    mtp = None
    blocks, head = (), None

    def __init__(self, script, info):
        self.batches = []  # (tokens, sequences, logit rows) of each step
        self._script = script
        self._vocab_size = info.vocab_size
        self._cache = torch.full((info.cache_size // PAGE_SIZE + 1, PAGE_SIZE), -1, dtype=torch.int32)

    def __call__(self, hidden, batch):
        step = batch.paged
        self.batches.append((len(batch.tokens), len(step.lengths), len(batch.logit_rows)))
        self._cache.view(-1)[step.slots] = batch.tokens
        counts = [1] * step.decodes + [prefill.count for prefill in step.prefills]
        lengths, positions = step.lengths.tolist(), step.positions.tolist()
        assert lengths[step.decodes :] == [prefill.length for prefill in step.prefills]
        assert positions == [at for count, end in zip(counts, lengths, strict=True) for at in range(end - count, end)]
        owners = [sequence for sequence, count in enumerate(counts) for _ in range(count)]
        logits = torch.zeros(len(batch.logit_rows), self._vocab_size)
        for out, row in zip(logits, batch.logit_rows.tolist(), strict=True):
            pages = step.tables[owners[row], : positions[row] // PAGE_SIZE + 1]
            answer = self._script(self._cache[pages].flatten()[: positions[row] + 1].tolist())
            if isinstance(answer, int):
                out[answer] = 10.0
            else:
                out.copy_(answer)
        return logits


def scripted_engine(script, *, folder=tiny.TOKENIZER, vocab_size=None, overlap=True, max_seq_len=256, **options):
    """An engine, and the segment that it runs."""
    tokenizer = Tokenizer(folder)
    info = ModelInfo(max_seq_len, options.pop("cache_size", 1024), vocab_size or tokenizer.size, "scripted")
    segment = ScriptedSegment(script, info)
    return Engine(Transformer(info, (segment,)), tokenizer, LoadOptions(folder, **options), overlap=overlap), segment


def reciting(prompt, reply, then=tiny.EOS):
    """A script that follows `prompt` with `reply`, and that with `then` for ever."""
    return lambda context: [*reply, then][min(max(len(context) - len(prompt), 0), len(reply))]


def wishing(prompt, *replies, size=tiny.VOCAB_SIZE):
    """A script that recites the first of `replies` that is still possible. Failing that, it wants to end."""

    def script(context):
        said, logits = context[len(prompt) :], torch.zeros(size)
        logits[tiny.EOS] = 10
        for rank, reply in reversed(list(enumerate(replies))):
            if list(reply[: len(said)]) == said:
                logits[[*reply, tiny.EOS][len(said)]] = 100 - rank
        return logits

    return script


def babbling(size=tiny.VOCAB_SIZE, favoured=()):
    """A script with arbitrary logits that depend on the whole context, and lean towards the `favoured` tokens."""

    def script(context):
        logits = torch.randn(size, generator=torch.Generator().manual_seed(hash(tuple(context)) % 2**32))
        logits[list(favoured)] += 6
        return logits

    return script


def digest(context):
    """A script whose token, never a special one, depends on every token of the context and on their order."""
    return 3 + hash(tuple(context)) % 90


def continuation(script, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(script(tokens))
    return tokens[len(prompt) :]


@dataclass
class Reply:
    """One request's events, checked for their order as they are added."""

    scored: tuple | None = None
    outputs: list = field(default_factory=list)
    end: Finished | Failed | None = None

    def add(self, event):
        assert self.end is None
        if isinstance(event, PromptScored):
            assert self.scored is None and not self.outputs
            self.scored = event.logprobs
        elif isinstance(event, Output):
            self.outputs.append(event)
        else:
            self.end = event

    @property
    def text(self):
        return "".join(output.text for output in self.outputs)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def logprobs(self):
        return [logprob for output in self.outputs for logprob in output.logprobs]


def drain(engine, replies=None):
    """Step until the engine is idle, and return the replies by id. Every page must be free by then."""
    replies = defaultdict(Reply) if replies is None else replies
    for _ in range(5000):
        if not engine.busy:
            break
        for event in engine.step():
            replies[event.id].add(event)
    stats = engine.stats()
    assert (engine.busy, stats.running, stats.waiting, stats.free_pages) == (False, 0, 0, stats.total_pages)
    return replies


def run(engine, *requests):
    for request in requests:
        engine.submit(request)
    replies = drain(engine)
    return [replies[request.id] for request in requests]
