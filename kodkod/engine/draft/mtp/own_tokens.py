"""The rare tokens of each sequence's context, which its guesses may come from besides the likely ones."""

import math

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.layers.mtp.vocabulary import OWN_TOKENS, DraftVocabulary
from kodkod.engine.sampling.noise import token_words

_LOOK_BACK = 8192  # tokens of a context
_FADING = 1 / 64  # of the share of misses, with each token


class OwnTokens:
    """A context's latest rare tokens, and the recent share of its tokens that its draft vocabulary lacked."""

    def __init__(self, rare: range) -> None:
        self.latest: dict[int, None] = {}  # oldest first
        self.missed = 0.0
        self._rare, self._seen = rare, 0

    def follow(self, tokens: list[int]) -> None:
        latest, missed = self.latest, self.missed
        for token in tokens[max(self._seen, len(tokens) - _LOOK_BACK) :]:
            missed *= 1 - _FADING
            if token in self._rare:
                if latest.pop(token, True):
                    missed += _FADING
                latest[token] = None
                if len(latest) > OWN_TOKENS:
                    del latest[next(iter(latest))]
        self.missed, self._seen = missed, len(tokens)


class LaneVocabularies:
    """Each lane's draft vocabulary on the device. It is a function of that lane's context alone, so that no request's
    guesses, and hence its speed, tell of another's text."""

    def __init__(self, vocabulary: DraftVocabulary, known: int, lanes: int, like: Tensor) -> None:
        """Only the first `known` ids can be guessed. `like` is a matrix of hidden states."""
        self._projection, self._rare_rows = vocabulary.projection, vocabulary.rare_rows()
        self._likely = likely = min(vocabulary.likely, known)
        self.rare = range(likely, known)
        self.all_words = token_words(known, like.device)
        columns = torch.arange(likely + OWN_TOKENS, dtype=torch.int32, device=like.device)
        self.ids = columns.clamp_(max=likely - 1).repeat(lanes, 1)
        """int32 [lanes, columns]: the token of each column of `logits`."""
        self.words = self.all_words[self.ids]
        self._rows = like.new_zeros(lanes, OWN_TOKENS, like.shape[1])
        self._unused = torch.full((lanes, OWN_TOKENS), -math.inf, device=like.device)
        self._places: list[dict[int, int]] = [{} for _ in range(lanes)]  # of each token that a lane has
        self._holders: list[OwnTokens | None] = [None] * lanes

    def logits(self, states: Tensor) -> Tensor:
        """Float32 [rows, columns], for the head's `states` in the first lanes."""
        rows = len(states)
        likely = self._projection.start(states).values()[0][:, : self._likely]
        own = torch.bmm(self._rows[:rows], states[:, :, None])[:, :, 0] + self._unused[:rows]
        return torch.cat([likely.float(), own], dim=1)

    def give(self, lane: int, own: OwnTokens) -> None:
        """Make these the lane's rare tokens."""
        places, device = self._places[lane], self._rows.device
        if self._holders[lane] is not own:  # even the order of the columns, which breaks ties, must be its own
            self._holders[lane], places = own, {}
        elif places.keys() == own.latest.keys():
            return
        places = {token: place for token, place in places.items() if token in own.latest}
        free = sorted(set(range(OWN_TOKENS)) - set(places.values()))
        new = [token for token in own.latest if token not in places]
        self._places[lane] = places = places | dict(zip(new, free, strict=False))
        self._unused[lane].fill_(-math.inf).index_fill_(0, upload(list(places.values()), torch.int64, device), 0)
        if not new:
            return
        tokens, targets = upload([new, free[: len(new)]], torch.int64, device)
        picked = [token - self._likely for token in new]
        codes, scales = (upload(part[picked], part.dtype, device) for part in self._rare_rows)
        self._rows[lane].index_copy_(0, targets, (codes * scales).to(self._rows.dtype))
        self.ids[lane, self._likely :].index_copy_(0, targets, tokens.int())
        self.words[lane, self._likely :].index_copy_(0, targets, self.all_words[tokens])
