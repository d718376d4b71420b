"""`kodkod convert`. The quantizers are in `kodkod.engine.quantize`."""
