"""Models with random weights, for timing and checking the engine without a download.

checkpoint = synthetic_checkpoint("tiny", "exl2", 4.0)
options = LoadOptions(checkpoint.folder)
engine = Engine(load_checkpoint(checkpoint, options), synthetic_tokenizer(checkpoint), options)
"""

from kodkod.engine.synthetic.checkpoint import SyntheticCheckpoint, outline_at, synthetic_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer

__all__ = ["SyntheticCheckpoint", "outline_at", "synthetic_checkpoint", "synthetic_tokenizer"]
