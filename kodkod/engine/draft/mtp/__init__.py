"""Drafting with the MTP head of the model.

Guesses come from the first fifth of the token ids and the context's latest 256 others. Where that misses over an eighth
of the tokens, as is likely in Chinese, or over 16 sequences run, all ids are scored, except with tensor parallelism.
"""
