"""Block-quantized matrices: GGUF's types, integers with a scale for each group, FP8 and FP4.

    weight = (value(code) * multiplier - offset) * factor

A `Scheme` says what the terms are. A format reads its file into `BlockFields`, and packs those into `BlockWeights`.
"""
