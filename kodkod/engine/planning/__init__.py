"""Whether and how a model fits its devices, from headers alone. `kodkod plan` and loading both ask here."""
