"""A multi-token prediction head as a part of the model. `draft/mtp/` guesses with it."""
