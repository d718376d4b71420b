"""The engine and the splitter must agree on where a constrained answer begins."""

import re

import pytest

from kodkod.protocol.types import Constraint, Reasoning, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from kodkod.text.vocabulary import Vocabulary
from tests import tiny
from tests.chat.chatting import fold, markup
from tests.engine.scripted import run, scripted_engine, wishing

pytest.importorskip("llguidance")

THINKING = Reasoning("<think>", "</think>", open=True)


@pytest.mark.parametrize("pattern", ["yes|no", " yes", r"\n- a", r"\n\nno"])
@pytest.mark.parametrize("wish", ["\n  yes", " yes", "\n\n- a", "\n\nyes", "\n" * 7 + "no"])
def test_p18_the_content_after_thoughts_fits_the_constraint(pattern, wish):
    tokenizer = Tokenizer(tiny.TOKENIZER)
    prompt = tuple(tokenizer.encode("hello"))
    engine, _ = scripted_engine(wishing(prompt, Vocabulary(tokenizer).spell(f"hm</think>{wish}".encode())))
    constraints = (Constraint("regex", pattern),)
    (reply,) = run(engine, Request(0, prompt, 60, Sampling(temperature=0), constraints=constraints, reasoning=THINKING))
    assert reply.end.reason == "stop"
    assert re.fullmatch(pattern, fold([reply.text], markup(None, THINKING, constrained=True)).content)
