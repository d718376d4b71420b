"""The text on which a quantized cache is calibrated. Any change to it changes the replies of such a cache."""

from pathlib import Path

from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.system.files import is_present
from kodkod.text.tokenizer import Tokenizer

SAMPLE_TOKENS = 320

_TEXT = """\
The ferry to the outer islands first sailed in 1924, and for sixty years it carried mail, sheep and the only doctor. \
When a bridge was proposed, the council voted against it by 11 to 4.

"You're late again," Marta said, without looking up from the chart. He shrugged off his wet coat and told her that \
the road had flooded. She didn't believe a word of it.

User: Why does bread go stale faster in the fridge?
Assistant: Cold makes the starch crystallize sooner, which pushes water out of the crumb. **Freeze it** instead.

```python
def median(values: list[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
```

{"city": "Lisbon", "nights": 3, "paid": false}

If 3x + 7 = 25, then x = 6. Il pleut depuis ce matin. 明天我们坐火车去北京。

Researchers who followed 2,400 patients found no link between the drug and memory loss, although they warned that \
the study was too short to settle the question. Shares in the company rose on Tuesday, and its rivals declined to \
comment. A larger trial is expected to begin in March, at hospitals in Canada, India and Brazil.
"""


def sample_tokens(folder: Path, vocab_size: int) -> list[int]:
    """The text's ids, cut or repeated to `SAMPLE_TOKENS`. A synthetic model has no tokenizer, and reads the bytes."""
    ids = Tokenizer(folder).encode(_TEXT) if is_present(folder / "tokenizer.json") or gguf_at(folder) else []
    ids = ids or list(_TEXT.encode())
    return [ids[index % len(ids)] % vocab_size for index in range(SAMPLE_TOKENS)]
