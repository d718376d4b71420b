"""Ending a reply early with the text that it has, for reasons that the engine does not know."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Literal

from kodkod.chat.deltas import Delta, Ending
from kodkod.protocol.types import Finished, Output, Request
from kodkod.server.generation.generation import EncodedPrompt, Generation
from kodkod.server.hosting.served import ServedModel


class Stopper:
    """Sees the text of a reply's first choice as it comes, and can stop all choices. Use it on the event loop."""

    outcome: Literal["finished", "cancelled"] = "cancelled"  # what a stop counts as, in the log and the metrics

    def __init__(self) -> None:
        self.stopped = False
        self._waiting: asyncio.Timeout | None = None

    def stop(self) -> None:
        if self._waiting is not None and not self.stopped:
            self._waiting.reschedule(0)
        self.stopped = True

    def read(self, text: str) -> str:
        """The part of the text so far that can now be sent."""
        return text

    def rest(self) -> str:
        """What `read` has held back, once the reply has ended by itself."""
        return ""

    async def next_of(self, deltas: AsyncGenerator[Delta, None]) -> Delta | None:
        """The next delta, or None at the end. A stop ends the wait, be it for the queue or for a long prompt."""
        if self.stopped:
            return None
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await anext(deltas, None)
        except TimeoutError:
            if not self.stopped:
                raise
            return None
        finally:
            self._waiting = None


class StoppableGeneration(Generation):
    """The choices for one prompt. Those that `stopper` stops end as if they had met a stop string."""

    def __init__(
        self, model: ServedModel, prompt: Sequence[int], template: Request, copies: int, stopper: Stopper
    ) -> None:
        super().__init__(model, [EncodedPrompt(tuple(prompt))], template, copies, "prompt")
        self._stopper = stopper
        self._cached_so_far = 0

    async def deltas(self, with_thoughts: bool) -> AsyncGenerator[Delta, None]:
        stopper, unfinished = self._stopper, dict.fromkeys(range(self.choice_count))
        async with aclosing(super().deltas(with_thoughts)) as deltas:
            while delta := await stopper.next_of(deltas):
                if delta.ending:
                    del unfinished[delta.index]
                if delta.index == 0:
                    delta = replace(delta, text=stopper.rest() if delta.ending else stopper.read(delta.text))
                if delta.text or delta.ending:
                    yield delta
        if stopper.stopped and stopper.outcome == "finished":
            self.outcome, self._ending, self._finished = "finished", "stop", self.choice_count
            self.cached_tokens = self._cached_so_far
        for index in unfinished:
            yield Delta(index, ending=Ending("stop", None, None))

    def _count(self, index: int, event: Output | Finished) -> None:
        super()._count(index, event)
        if index == 0:
            self._cached_so_far = max(self._cached_so_far, event.cached_tokens)
