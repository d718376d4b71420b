"""From the engine's events for one sequence to pieces of a reply, in no particular dialect."""

import codecs
from dataclasses import dataclass

from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import Finished, FinishReason, Output, PromptScored, TokenLogprob

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Candidate:
    data: bytes
    logprob: float


@dataclass(frozen=True)
class ScoredToken:
    data: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[Candidate, ...]
    offset: int  # in the choice's text, in UTF-16 units, as JavaScript clients cut it


@dataclass(frozen=True)
class Delta:
    index: int
    text: str = ""
    tokens: tuple[ScoredToken, ...] = ()
    finish_reason: FinishReason | None = None


class Choice:
    """One of a reply's choices, as it grows."""

    def __init__(self, index: int, tokenizer: Tokenizer, prompt: tuple[int, ...], echo: str) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._echo = echo
        self._offset = _units(echo)

    def deltas(self, event: PromptScored | Output | Finished) -> list[Delta]:
        echo, self._echo = self._echo, ""
        if isinstance(event, PromptScored):
            return [Delta(self._index, echo, self._score_prompt(event.logprobs))]
        deltas = [Delta(self._index, echo)] if echo else []
        if isinstance(event, Finished):
            deltas.append(Delta(self._index, finish_reason=event.reason))
        elif event.text or event.logprobs:
            # With logprobs on, the engine sends each token in an event of its own, which is how clients want them.
            tokens = tuple(self._scored(entry, self._offset) for entry in event.logprobs)
            deltas.append(Delta(self._index, event.text, tokens))
            self._offset += _units(event.text)
        return deltas

    def _score_prompt(self, entries: tuple[TokenLogprob, ...]) -> tuple[ScoredToken, ...]:
        pieces = [self._tokenizer.token_bytes(token) for token in self._prompt]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        widths = [_units(decoder.decode(piece)) for piece in pieces]
        # The tokens may spell more than the text: a BOS or a leading space that the tokenizer added.
        offset = min(0, self._offset - sum(widths))
        tokens = [ScoredToken(pieces[0], None, (), 0)]
        for entry, previous_width in zip(entries, widths[:-1], strict=True):
            offset += previous_width
            tokens.append(self._scored(entry, max(0, offset)))
        return tuple(tokens)

    def _scored(self, entry: TokenLogprob, offset: int) -> ScoredToken:
        spell = self._tokenizer.token_bytes
        top = tuple(Candidate(spell(token), _finite(logprob)) for token, logprob in entry.top)
        return ScoredToken(spell(entry.token), _finite(entry.logprob), top, offset)


def _finite(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
