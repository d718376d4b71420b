"""The safetensors formats of other runtimes' quantizers. AutoRound writes GPTQ's, AWQ's or compressed-tensors'."""
