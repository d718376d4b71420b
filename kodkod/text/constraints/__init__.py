"""From the source of a constraint to a matcher of llguidance. Nothing here needs numpy or a tokenizer."""
