"""Drafting with the MTP head of the model."""
