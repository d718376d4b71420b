"""The samplers that look at the tokens that a sequence has already used."""
