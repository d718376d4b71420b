"""Models with random weights, for timing and checking the engine without a download.

checkpoint = synthetic_checkpoint("tiny", "exl2", 4.0)
options = LoadOptions(checkpoint.folder)
engine = Engine(load_checkpoint(checkpoint, options), synthetic_tokenizer(checkpoint), options)
"""
