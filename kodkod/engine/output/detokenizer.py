"""From sampled tokens to text that is safe to send: whole characters, and no piece of a stop string."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass

from kodkod.engine.output.phrases import phrases
from kodkod.engine.output.thoughts import AnswerFinder
from kodkod.protocol.types import Output, Request, TokenLogprob
from kodkod.text.tokenizer import Tokenizer

LONGEST_PARTIAL_CHARACTER = 3  # bytes, and so tokens


@dataclass(slots=True)
class _Piece:
    """A token, and the characters that it completes."""

    token: int
    logprob: TokenLogprob | None
    text: str
    shown: bool


class TextStream:
    """One request's completion. Text is released a whole token at a time, so tokens and text stay aligned.

    It decodes the tokens' bytes, so a token costs the same however long the text is, and the first one keeps its space.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.stopped: str | None = None  # the stop string that was found
        self._tokenizer = tokenizer
        self._request = request
        self._stops = phrases(request.stop_strings, casefold=False)
        tags = () if request.reasoning is None else (request.reasoning.start, request.reasoning.end)
        self._markup = *request.markup, *tags
        self._answer = AnswerFinder(request.reasoning) if request.reasoning and request.stop_strings else None
        self._matches: list[tuple[int, str]] = []  # stop strings in the held text that have not been judged yet
        self._partial = ""  # the ending that could grow into a stop string
        self._held: list[_Piece] = []
        self._length = 0  # of their text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt given as ids may end inside a character, which a constrained reply cannot complete.
        if not request.constraints:
            self._decoder.decode(b"".join(map(tokenizer.token_bytes, request.prompt[-LONGEST_PARTIAL_CHARACTER:])))

    def push(
        self,
        token: int,
        logprob: TokenLogprob | None = None,
        data: bytes | None = None,
        may_stop: Callable[[int], bool] | None = None,
    ) -> list[Output]:
        """Take the next token, which adds `data` or else all of its bytes, and return what can now be sent.

        `may_stop` can overrule a stop string. It is told how many bytes have come since the string began.
        """
        text = self._decoder.decode(self._tokenizer.token_bytes(token) if data is None else data)
        shown = not (self._request.skip_special_tokens and self._is_skipped(token, text))
        if answer := self._answer:
            answer.push(text)
        if text and shown and not self._held and self._stops.initials.isdisjoint(text):  # as for most tokens
            return [Output(self._request.id, text, (token,), () if logprob is None else (logprob,))]
        self._held.append(_Piece(token, logprob, text, shown))
        for char in text:  # by their ends, so that the tokens' boundaries do not decide between stops that overlap
            self._length += 1
            self._partial, found = self._stops.step(self._partial, char)
            self._matches += sorted((self._length - len(stop), stop) for stop in found)
        if answer and answer.undecided and self._matches:
            return []
        matches, self._matches = self._matches, []
        if answer:
            start = self._length - answer.answered
            matches = [(at, stop) for at, stop in matches if at >= start or stop in self._request.turn_stops]
        held = "".join(piece.text for piece in self._held) if matches else ""
        for at, stop in matches:
            if may_stop is None or may_stop(len(held[at:].encode()) + len(self._decoder.getstate()[0])):
                self.stopped = stop
                return self._release_before(at + len(stop) if stop in self._request.kept_stops else at)
        count, safe = 0, self._length - len(self._partial)
        for index, piece in enumerate(self._held):
            if (safe := safe - len(piece.text)) < 0:
                break
            if piece.text:
                count = index + 1
        return self._release(count)

    def flush(self) -> list[Output]:
        """End the text. What was held back is sent, and a character that was cut off becomes U+FFFD."""
        if self.stopped:
            return []
        tail = self._decoder.decode(b"", final=True)
        if self._held:
            self._held[-1].text += tail
            return self._release(len(self._held))
        return [Output(self._request.id, tail, (), ())] if tail else []

    def _is_skipped(self, token: int, text: str) -> bool:
        return token in self._tokenizer.special_ids and not any(text in tag for tag in self._markup)

    def _release_before(self, cut: int) -> list[Output]:
        """Send the first `cut` held characters, with the tokens that have a part in them."""
        count = 0
        while cut:
            piece = self._held[count]
            piece.text = piece.text[:cut]
            cut -= len(piece.text)
            count += 1
        return self._release(count)

    def _release(self, count: int) -> list[Output]:
        pieces = self._held[:count]
        del self._held[:count]
        self._length -= sum(len(piece.text) for piece in pieces)
        groups = [pieces] if pieces and self._request.logprobs is None else [[piece] for piece in pieces]
        return [
            Output(
                self._request.id,
                "".join(piece.text for piece in group if piece.shown),
                tuple(piece.token for piece in group),
                tuple(piece.logprob for piece in group if piece.logprob is not None),
            )
            for group in groups
        ]
