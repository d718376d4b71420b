"""The starts of the text that a model writes for its own calibration: prose, code, other languages and chat."""

import logging
import random
from itertools import zip_longest

from kodkod.chat.template import load_template
from kodkod.errors import KodkodError
from kodkod.quantize.source import SourceModel
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DOCUMENTS = (
    "The history of the region begins in",
    'She closed the door behind her and said, "',
    "import os\nimport sys\n\n\nclass",
    "Officials confirmed on Monday that",
    "Abstract. We study",
    "La ville est connue pour",
    "Theorem 2. Let $f$ be",
    "Early life and career\n\nBorn in",
    "honestly i never thought that",
    "#include <stdio.h>\n\n",
    "The species was first described in",
    "今天的新闻：",  # noqa: RUF001
    "This Agreement is entered into by",
    "The album was released in",
    '{\n  "',
    "Chapter One\n\n",
    "Die Regierung hat",
    "Patients who present with",
    "In the second half of the season, the team",
    "Ingredients:\n-",
    "Вчера вечером",
    "The battle began when",
    "export async function",
    "Revenue for the third quarter",
    "Los científicos han descubierto",
    "The film received mixed reviews.",
    "| Year | Name |",
    "Philosophers have long argued that",
    "昔々、ある村に",
    "The engine consists of",
    "Dear",
    "The",
)

_REQUESTS = (
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper, with dialogue.",
    "Write a Python function that merges overlapping intervals, and test it.",
    "A train covers 180 km in 2.5 hours. How far does it go in 40 minutes? Show your steps.",
    "You are a grumpy innkeeper. *I walk in, soaked with rain.* Any rooms left?",
    "Why did the Roman Republic fall?",
    "Translate into Italian and Portuguese: We will meet at the station at noon.",
    "I had an awful day and can't sleep. Can we talk?",
    "Give me JSON for three imaginary customers and their orders.",
    "Plan a weekend in Kyoto on a small budget.",
    "Write a poem about winter.",
    "请介绍一下你最喜欢的一本书。",
    "Compare renting and buying a home, in a table.",
    "My SQL query with two joins is slow. What should I check?",
    "Draft an email that asks my manager for a week off.",
    "Tell me something surprising.",
)

_NOISE_EVERY, _NOISE_TOKENS = 24, 64  # random tokens stand in for what the model would never write


def encode_openings(source: SourceModel, tokenizer: Tokenizer) -> list[list[int]]:
    """The openings' tokens, ordered so that any few in a row are varied."""
    documents = [tokenizer.encode(text) for text in _DOCUMENTS]
    mixed = zip_longest(documents[::2], documents[1::2], _chats(source, tokenizer))
    size, chance = min(tokenizer.size, source.architecture.vocab_size), random.Random(0)
    openings = [[token for token in ids if token < size] for group in mixed for ids in group if ids]
    for place in range(_NOISE_EVERY // 2, len(openings), _NOISE_EVERY):
        openings.insert(place, tokenizer.encode("") + [chance.randrange(size) for _ in range(_NOISE_TOKENS)])
    return [ids for ids in openings if ids]


def _chats(source: SourceModel, tokenizer: Tokenizer) -> list[list[int]]:
    try:
        if template := load_template(source.folder, tokenizer.special_tokens):
            prompts = (template.render([{"role": "user", "content": request}]) for request in _REQUESTS)
            return [tokenizer.encode(prompt, add_bos=False) for prompt in prompts]
    except KodkodError as error:
        logger.warning(f"The calibration text will not use the chat template. {error}")
    return [tokenizer.encode(f"Question: {request}\nAnswer:") for request in _REQUESTS]
