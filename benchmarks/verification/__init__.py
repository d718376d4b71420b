"""What verifying a draft costs beside a plain step, for Qwen3.5-27B in EXL3 at 4 bits with 32k tokens of Q4 cache.

python -m benchmarks.verification times both steps on a card. benchmarks.kernel_costs counts their bytes without one.
"""
