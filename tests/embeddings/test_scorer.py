"""The cross-encoder, against transformers on token ids that are put together here."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kodkod.embeddings.folder import is_reranker
from kodkod.embeddings.messages import QueryTooLong
from kodkod.errors import KodkodError
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.embeddings.tiny import LIMIT, cross_encoder, embedding_model

pytest.importorskip("sentence_transformers")

from kodkod.embeddings.scorer import Scorer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cross_encoder(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def scorer(folder):
    return Scorer(folder, "cpu")


def expected_scores(folder, query, documents):
    """Each word must be a letter."""
    from transformers import BertForSequenceClassification

    model, words = BertForSequenceClassification.from_pretrained(folder), (folder / "vocab.txt").read_text().split()
    scores = []
    for document in documents:
        first, second = ["[CLS]", *query.split(), "[SEP]"], [*document.split(), "[SEP]"]
        ids, kinds = [words.index(word) for word in first + second], [0] * len(first) + [1] * len(second)
        with torch.no_grad():
            scores.append(model(torch.tensor([ids]), token_type_ids=torch.tensor([kinds])).logits.sigmoid().item())
    return scores


def test_scores_are_the_sigmoid_of_each_pair_alone(folder, scorer):
    documents = [" ".join("abcdefg"[: 1 + index % 7]) for index in range(40)]
    *turns, scored = scorer.score("x y", documents, None)
    np.testing.assert_allclose(scored.scores, expected_scores(folder, "x y", documents), atol=1e-5)
    assert turns == [None] and scored.tokens == sum(5 + len(document.split()) for document in documents)
    assert np.ptp(scored.scores) > 0.01


def test_a_document_is_cut_and_never_the_query(folder, scorer):
    query, document = "x y " * 12, "a b c d e f g " * 10**5
    (scored,) = scorer.score(query, [document], None)
    np.testing.assert_allclose(scored.scores, expected_scores(folder, query, ["a b c d e"]), atol=1e-5)
    (scored,) = scorer.score(query, [document, "g"], 2)
    np.testing.assert_allclose(scored.scores, expected_scores(folder, query, ["a b", "g"]), atol=1e-5)
    assert next(scorer.score("x " * (LIMIT - 4), [document, ""], None)).tokens == 2 * LIMIT - 1
    for words in (LIMIT - 3, 10**5):
        assert list(scorer.score("x " * words, ["a"], None)) == [QueryTooLong(LIMIT)]


@pytest.mark.wide
def test_what_is_no_reranker_is_told_apart_or_refused(folder, tmp_path):
    assert is_reranker(folder) and not is_reranker(embedding_model(tmp_path / "embedder"))
    assert not is_reranker(tiny.TOKENIZER) and not is_reranker(tmp_path / "missing")
    with pytest.raises(KodkodError, match="sorts texts into 3 classes"):
        Scorer(cross_encoder(tmp_path / "three", labels=3), "cpu")
    path = cross_encoder(tmp_path / "headless") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if "pooler" not in name}, path)
    with pytest.raises(KodkodError, match=r"lacks weights, such as bert\.pooler"):
        Scorer(path.parent, "cpu")


@pytest.mark.wide
def test_no_batch_is_larger_than_the_one_that_is_reserved_for(folder, monkeypatch):
    monkeypatch.setattr("kodkod.embeddings.scorer._BATCH_TOKENS", 4 * LIMIT)
    scorer, shapes = Scorer(folder, "cpu"), []
    scorer._model[0].register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0]["input_ids"].shape)))
    scorer.reserve()
    list(scorer.score("x", ["a " * 100] * 9, None))
    assert shapes == [(4, LIMIT)] * 3 + [(1, LIMIT)]


@pytest.mark.wide
def test_a_causal_cross_encoder_keeps_the_end_of_its_template(tmp_path):
    """As Qwen3-Reranker is published for the library. Each digit is a token."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    source = tiny.dense(tmp_path / "source", "qwen3")
    turns = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    (source / "chat_template.jinja").write_text(turns + "<|im_start|>")
    network = Transformer(str(source), transformer_task="text-generation", max_seq_length=16)
    CrossEncoder(modules=[network, LogitScore(true_token_id=40, false_token_id=41)]).save(str(tmp_path / "saved"))
    assert is_reranker(tmp_path / "saved")
    (scored,) = Scorer(tmp_path / "saved", "cpu").score("12", ["3456789" * 20, "5"], None)
    texts = [f"<|im_start|>12<|im_end|><|im_start|>{kept}<|im_end|><|im_start|>" for kept in ("345678934", "5")]
    rows = [families.expected_logits(source, Tokenizer(source).encode(text))[-1] for text in texts]
    np.testing.assert_allclose(scored.scores, [(row[40] - row[41]).sigmoid() for row in rows], atol=1e-4)
