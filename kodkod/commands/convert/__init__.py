"""`kodkod convert`. The quantizers are in `kodkod.quantize`."""
