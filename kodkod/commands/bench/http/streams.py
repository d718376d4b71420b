"""A streamed reply as it arrived, and the rate at which several of them ran together."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from kodkod.commands.bench.cells import PromptRefused, Skipped

_LEAST_SHARED = 4  # tokens of each reply that must arrive while all are generating


@dataclass(frozen=True)
class TimedReply:
    sent: float
    first: float  # when the first text came, or for an empty reply, its end
    times: tuple[float, ...]  # of the chunks that held text
    counts: tuple[float, ...]  # tokens up to and with each of them
    prompt_tokens: int | None
    cached_tokens: int
    counted: bool  # False if the tokens are unknown, and each chunk was taken for one
    stopped_early: bool

    def tokens_at(self, time: float) -> float:
        """The tokens that had come by `time`, which lies within the reply. They come evenly between chunks."""
        after = bisect_right(self.times, time)
        if after == len(self.times):
            return self.counts[-1]
        (start, end), (low, high) = self.times[after - 1 : after + 1], self.counts[after - 1 : after + 1]
        return low + (high - low) * (time - start) / (end - start)


def read_reply(sent: float, events: Iterable[tuple[float, bytes]], max_tokens: int) -> TimedReply:
    """Read a text or chat completion from the arrival time and the JSON of each of its events."""
    times, sizes, reason, ended = [], [], None, None
    usage: dict[str, Any] = {}
    for time, data in events:
        try:
            event = json.loads(data)
            if event.get("error"):
                raise PromptRefused(f"The server failed in mid-reply: {error_text(data)}")
            usage = dict(event.get("usage") or usage)
            for choice in event.get("choices") or ():
                if text := _text(choice):
                    times.append(time)
                    sizes.append(len(text))
                if choice.get("finish_reason"):
                    reason, ended = choice["finish_reason"], time
        except (ValueError, AttributeError, TypeError) as error:
            raise Skipped(f"The server sent something other than a completion: {error_text(data)}") from error
    if (first := times[0] if times else ended) is None:
        raise Skipped("The server ended its reply without a token.")
    total = _count(usage, "completion_tokens") or (max_tokens if reason == "length" else None)
    if total is None or total <= len(times):
        counts = [float(number + 1) for number in range(len(times))]
    else:  # each chunk holds a token, and the others are shared out by length
        extra = (total - len(times)) / max(sum(sizes), 1)
        counts = list(accumulate(1 + extra * size for size in sizes))
    cached = _count(usage.get("prompt_tokens_details"), "cached_tokens") or 0
    prompt_tokens, early = _count(usage, "prompt_tokens"), (total or len(times)) < max_tokens
    return TimedReply(sent, first, tuple(times), tuple(counts), prompt_tokens, cached, total is not None, early)


def joint_rate(replies: Sequence[TimedReply]) -> float:
    """Tokens per second over all the replies, from the last one's first token until the first one ends."""
    if all(len(reply.times) > 1 for reply in replies):
        start, end = max(reply.times[0] for reply in replies), min(reply.times[-1] for reply in replies)
        if start < end:
            tokens = sum(reply.tokens_at(end) - reply.tokens_at(start) for reply in replies)
            if tokens >= _LEAST_SHARED * len(replies):
                return tokens / (end - start)
    if any(reply.stopped_early for reply in replies):
        raise Skipped("The server ended a reply too soon for it to be timed, although ignore_eos was asked for.")
    if any(len(reply.times) < 2 or reply.times[0] == reply.times[-1] for reply in replies):
        raise Skipped("The server sent a reply in one piece, so its tokens cannot be timed.")
    raise Skipped(f"The server did not generate {len(replies)} replies at once. Raise its batch size or its cache.")


def error_text(body: bytes) -> str:
    """The message in an error's body, in a line."""
    try:
        found = json.loads(body)
    except ValueError:
        found = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return "".join(filter(str.isprintable, " ".join(str(found).split())))[:300]


def _text(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning") or ""


def _count(table: object, key: str) -> int | None:
    value = table.get(key) if isinstance(table, dict) else None
    return value if isinstance(value, int) and value > 0 else None
