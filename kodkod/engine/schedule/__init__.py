"""Which tokens each step computes, and which pages hold them. Nothing here imports torch."""
