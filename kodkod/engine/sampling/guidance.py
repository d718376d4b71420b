"""Classifier-free guidance (arXiv 2306.17806), which steers a reply away from what a negative prompt makes likely."""

from torch import Tensor

from kodkod.engine.schedule.sequence import Sequence


class Guidance:
    """Keeps the logprobs of each negative sequence until its lead is sampled. It never waits for the device."""

    def __init__(self) -> None:
        self._negatives: dict[int, Tensor] = {}  # by request

    def apply(self, logits: Tensor, sequences: list[Sequence | None]) -> tuple[Tensor, list[Sequence | None]]:
        """The scores to sample from in place of `logits`, float32 [rows, known], and the rows' sequences without the
        negative ones."""
        guided = [(row, each) for row, each in enumerate(sequences) if each and each.lead.negative is not None]
        if not guided:
            return logits, sequences
        scores, sequences = logits.clone(), list(sequences)
        for row, sequence in guided:
            if sequence.lead is not sequence:
                self._negatives[sequence.request.id], sequences[row] = logits[row].log_softmax(0), None
        for row, sequence in guided:
            if sequence.lead is sequence:
                negative = self._negatives[sequence.request.id]
                scores[row] = negative.lerp(logits[row].log_softmax(0), sequence.request.guidance_scale)
        return scores, sequences

    def forget(self, request_id: int) -> None:
        self._negatives.pop(request_id, None)
