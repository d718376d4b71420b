"""Scores any number of models and cache modes on one text, against one run of a reference."""

from collections.abc import Sequence
from dataclasses import replace

from kodkod.commands.eval.report import EvalReport
from kodkod.commands.eval.scores import Scores, score
from kodkod.commands.eval.spool import open_spool
from kodkod.commands.eval.subject import EvalSubject, check_same_tokens
from kodkod.commands.eval.text import LENGTH, ROWS, check_shape, cut_rows
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.system.progress import Bars, no_bars
from kodkod.text.tokenizer import Tokenizer


def evaluate(
    models: Sequence[LoadOptions],
    text: str,
    reference: LoadOptions | None = None,
    *,
    rows: int = ROWS,
    length: int = LENGTH,
    bars: Bars = no_bars,
) -> list[EvalReport]:
    """A report for each of `models`, which share a tokenizer. All are checked first, and then loaded one at a time.

    The options' sizes and `tensor_parallel` are not used, and neither is the reference's cache mode. The reference
    never multiplies in int8.
    """
    check_shape(rows, length)
    subjects = [EvalSubject.open(options, length) for options in models]
    if not subjects:
        return []
    if reference is None:
        ids = _shared_rows(subjects, text, rows, length)
        return [_report(subject, score(subject, ids, bars=bars)) for subject in subjects]
    standard = EvalSubject.open(replace(reference, cache_mode=CacheMode(), int8_prefill=False), length)
    ids = _shared_rows([*subjects, standard], text, rows, length)
    with open_spool(rows * length, standard.vocab_size) as spool:
        perplexity = score(standard, ids, record=spool, bars=bars).perplexity
        reports = [_report(subject, score(subject, ids, against=spool, bars=bars)) for subject in subjects]
    return [replace(report, reference=str(standard.folder), reference_perplexity=perplexity) for report in reports]


def _shared_rows(subjects: Sequence[EvalSubject], text: str, rows: int, length: int) -> list[list[int]]:
    first, *others = dict.fromkeys(subject.folder for subject in subjects)
    tokenizer = Tokenizer(first)
    cut = cut_rows(tokenizer, text, rows, length)
    ids = [token for row in cut for token in row]
    for folder in others:
        check_same_tokens(folder, first, tokenizer, text, ids)
    for subject in subjects:
        subject.check_ids(ids)
    return cut


def _report(subject: EvalSubject, scores: Scores) -> EvalReport:
    kl, agrees = scores.kl, scores.agrees
    return EvalReport(
        perplexity=scores.perplexity,
        kl=None if kl is None else float(kl.mean()),
        top1_agreement=None if agrees is None else float(agrees.double().mean()),
        bpw=subject.stored.bits_per_weight,
        head_bpw=subject.head_bits,
        file_bytes=subject.file_bytes,
        kl_median=None if kl is None else float(kl.quantile(0.5)),
        kl_p99=None if kl is None else float(kl.quantile(0.99)),
        reference_perplexity=None,
        model=str(subject.folder),
        reference=None,
        formats=subject.stored.formats,
        cache_mode=str(subject.options.cache_mode),
        rows=scores.losses.shape[0],
        length=scores.losses.shape[1] + 1,
        candidates=list(scores.candidates),
    )
