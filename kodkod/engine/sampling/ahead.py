"""The rows of a draft, which are sampled together before the host knows which of them count."""

from typing import NamedTuple

from kodkod.text.vocabulary import Mask


class Ahead(NamedTuple):
    """What a row supposes. It draws just what its sequence would draw after `guesses`, under `mask`."""

    guesses: tuple[int, ...] = ()
    mask: Mask | None = None
