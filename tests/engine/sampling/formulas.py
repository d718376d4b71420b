"""What each sampler should do to one row: transformers' processors, or the definition in plain float64 Python."""

import math
from itertools import accumulate

import torch
import transformers

GONE = -math.inf


def softmax(scores):
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    return [weight / total for total in [sum(weights)] for weight in weights]


def keep(scores, wanted):
    return [score if wanted(token) else GONE for token, score in enumerate(scores)]


def ranked(scores):
    return sorted((token for token, score in enumerate(scores) if score > GONE), key=lambda token: -scores[token])


def warp(processor, scores, context=()):
    return processor(torch.tensor([context], dtype=torch.long), torch.tensor([scores], dtype=torch.float64))[0].tolist()


def penalize(scores, sampling, context, prompt_length):
    """ExLlamaV3's fade around transformers' repetition penalty, and OpenAI's formula for the other two."""
    uses = {}
    for at, token in enumerate(context):
        beyond = len(context) - at - sampling.penalty_range if sampling.penalty_range else 0
        weight = 1 if beyond <= 0 else max(0, 1 - beyond / sampling.penalty_decay) if sampling.penalty_decay else 0
        if token < len(scores):
            uses.setdefault(token, []).append((weight, at >= prompt_length))
    full = warp(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)), scores, list(uses))
    scores = list(scores)
    for token, each in uses.items():
        replied = [weight for weight, in_reply in each if in_reply]
        scores[token] += max(each)[0] * (full[token] - scores[token])
        scores[token] -= sum(replied) * sampling.frequency_penalty + max(replied, default=0) * sampling.presence_penalty
    return scores


def dry_penalties(sampling, context, spell):
    """Tries every earlier place, as text-generation-webui does."""

    def breaks(tokens):
        before, whole = b"".join(map(spell, tokens[:-1])), b"".join(map(spell, tokens))
        texts = [text.encode() for text in sampling.dry_sequence_breakers if text]
        return any(whole[:end].endswith(text) for text in texts for end in range(len(before) + 1, len(whole) + 1))

    first, longest, unbroken = max(len(context) - (sampling.dry_range or len(context)), 0), {}, 0
    while unbroken < len(context) and not breaks(context[: len(context) - unbroken]):
        unbroken += 1
    for at in range(first + 1, len(context)):
        length = 0
        while length < min(at - first, unbroken) and context[at - 1 - length] == context[-1 - length]:
            length += 1
        longest[context[at]] = max(length, longest.get(context[at], 0))
    return {
        token: min(sampling.dry_multiplier * max(sampling.dry_base, 1) ** (length - sampling.dry_allowed_length), 1e9)
        for token, length in longest.items()
        if length >= max(sampling.dry_allowed_length, 1) and not breaks([*context, token])
    }


def top_n_sigma(scores, sigmas):
    best = max(scores)
    counted = [score for score in scores if score >= best - 100]
    mean = sum(counted) / len(counted)
    deviation = math.sqrt(sum((score - mean) ** 2 for score in counted) / len(counted))
    return keep(scores, lambda token: scores[token] >= best - sigmas * deviation)


def smooth(scores, factor, curve):
    gaps = [score - top for top in [max(scores)] for score in scores]
    return [GONE if gap == GONE else factor * (-(3 - curve) / 2 * gap**2 + (curve - 1) / 2 * gap**3) for gap in gaps]


def temper(scores, sampling):
    temperature = sampling.temperature
    if sampling.max_temp > sampling.min_temp:
        entropy = -sum(p * math.log(p) for p in softmax(scores) if p)
        share = entropy / (math.log(len(ranked(scores))) or 1)
        temperature = sampling.min_temp + (sampling.max_temp - sampling.min_temp) * share**sampling.temp_exponent
    return warp(transformers.TemperatureLogitsWarper(max(float(temperature), 1e-5)), scores)


def top_a(scores, factor):
    p = softmax(scores)
    return keep(scores, lambda token: p[token] >= factor * max(p) ** 2 or p[token] == max(p))


def tail_free(scores, mass):
    order, p = ranked(scores), softmax(scores)
    if len(order) < 3:
        return scores
    bends = [abs(p[a] - 2 * p[b] + p[c]) for a, b, c in zip(order, order[1:], order[2:], strict=False)]
    last = order[sum(reached / sum(bends) <= mass for reached in accumulate(bends))]
    return keep(scores, lambda token: scores[token] >= scores[last])


def truncate(scores, sampling):
    scores = warp(transformers.TopKLogitsWarper(sampling.top_k or len(scores)), scores)
    if sampling.top_p < 1:
        scores = warp(transformers.TopPLogitsWarper(sampling.top_p), scores)
    scores = warp(transformers.MinPLogitsWarper(sampling.min_p), top_a(scores, sampling.top_a))
    if sampling.tfs < 1:
        scores = tail_free(scores, sampling.tfs)
    if sampling.typical < 1:
        scores = warp(transformers.TypicalLogitsWarper(max(sampling.typical, 1e-300)), scores)
    return scores


def exclude_top_choices(scores, threshold, spared):
    p = softmax(scores)
    choices = [token for token in ranked(scores) if p[token] >= max(threshold, 1e-8) and token not in spared]
    return keep(scores, lambda token: token not in choices[:-1])


def skew(p, amount):
    """ExLlamaV2 walks down the sorted tokens to u ** exp(-amount), for a uniform u."""
    order = sorted(range(len(p)), key=lambda token: -p[token])
    edges = [0, *(reached ** math.exp(amount) for reached in accumulate(p[token] for token in order))]
    return [edges[rank + 1] - edges[rank] for rank in map(order.index, range(len(p)))]


class Expected:
    """Follows one request. Mirostat and adaptive-P keep their memory as llama.cpp does."""

    def __init__(self, sampling, prompt_length, tokenizer):
        self._sampling, self._prompt_length, self._tokenizer = sampling, prompt_length, tokenizer
        self._mu = 2 * sampling.mirostat_tau
        self._decay = min(sampling.adaptive_decay, 0.99)
        self._weight = 1 / (1 - self._decay)
        self._sum = (sampling.adaptive_target or 0) * self._weight
        self._p = None

    def distribution(self, logits, context, mask=None, excluding=False):
        """The probabilities of the next token. `mask` is a set of ids, and `excluding` says whether XTC acts."""
        sampling, tokenizer = self._sampling, self._tokenizer
        scores = self._adjusted(logits.tolist(), context, mask)
        if not sampling.temperature or sampling.top_k == 1 or not sampling.top_p:
            self._p = [float(token == scores.index(max(scores))) for token in range(len(scores))]
            return self._p
        if sampling.top_n_sigma:
            scores = top_n_sigma(scores, sampling.top_n_sigma)
        if sampling.smoothing_factor:
            scores = smooth(scores, sampling.smoothing_factor, sampling.smoothing_curve)
        if sampling.temperature_last:
            scores = temper(truncate(scores, sampling), sampling)
        else:
            scores = truncate(temper(scores, sampling), sampling)
        if excluding:
            lines = {token for token in range(len(scores)) if "\n" in tokenizer.decode([token])}
            spared = lines | tokenizer.special_ids | tokenizer.eos_ids
            scores = exclude_top_choices(scores, sampling.xtc_threshold, spared)
        if sampling.mirostat:
            uncut = softmax(scores)
            scores = keep(scores, lambda token: uncut[token] >= min(2**-self._mu, max(uncut)))
        self._p = p = softmax(scores)
        if sampling.adaptive_target is not None:
            target = min(max(2 * sampling.adaptive_target - self._sum / self._weight, 0), 1)
            distances = [abs(each - target) / 0.3 for each in p]
            p = softmax(keep([5 - 10 * d * d / (1 + d) for d in distances], lambda token: self._p[token] >= 1e-8))
        return skew(p, sampling.skew) if sampling.skew else p

    def accept(self, token):
        self._mu -= self._sampling.mirostat_eta * (-math.log2(self._p[token]) - self._sampling.mirostat_tau)
        self._sum = self._p[token] + self._decay * self._sum
        self._weight = 1 + self._decay * self._weight

    def _adjusted(self, scores, context, mask):
        sampling = self._sampling
        for token, bias in sampling.logit_bias:
            scores[token] += bias
        scores = penalize(scores, sampling, context, self._prompt_length)
        if sampling.dry_multiplier:
            penalties = dry_penalties(sampling, context, self._tokenizer.token_bytes)
            scores = [score - penalties.get(token, 0) for token, score in enumerate(scores)]
        allowed = set(sampling.allowed_tokens or range(len(scores))) - set(sampling.banned_tokens)
        return keep(scores, (allowed if mask is None else allowed & mask).__contains__)
