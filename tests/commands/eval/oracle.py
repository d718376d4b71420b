"""A text, and the figures that transformers gives for it."""

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from kodkod.protocol.types import LoadOptions

PASSAGE = """\
The kodkod is the smallest wild cat in the Americas. It lives in the wet forests of central and southern Chile, and in a
narrow strip of Argentina, where it climbs well and hunts mice, birds and lizards. Few people ever see one. Farmers know
it mostly from the hens that go missing, and biologists from cameras that they strap to the trunks of trees.

A lighthouse keeper's day began with the lens. He drew the curtains against the sun, wiped the soot from each prism,
filled the oil tank and wound the clockwork that turned the light. Then he wrote the wind and the weather in the log:
"March 3, 1891. Gale from the south-west; two ships passed at 4:15, both under short sail."

To make bread, mix 500 g of flour with 350 g of water and a spoon of salt, add the yeast, and leave the dough overnight
in a cool place. In the morning, fold it twice, let it rise again, and bake it in a very hot oven for forty minutes.
"""
TEXT = PASSAGE * 3


def on_cpu(folder, **options):
    return LoadOptions(folder, devices=("cpu",), **options)


def token_rows(folder, rows, length, text=TEXT):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    return torch.tensor(ids[: rows * length]).view(rows, length)


def logits_of(folder, ids):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(ids).logits.double()


def perplexity(logits, ids):
    return float(F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp())


def divergence(reference, model):
    """Of logits, at each position."""
    return F.kl_div(model.log_softmax(-1), reference.log_softmax(-1), reduction="none", log_target=True).sum(-1)


def agreement(reference, model):
    return float((reference.argmax(-1) == model.argmax(-1)).double().mean())
