"""From sampled tokens to a reply's text: detokenizing, stops, bans and constraints."""
