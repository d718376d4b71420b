"""LoRA adapters in PEFT's layout. They run beside the model's weights, which are never changed."""
