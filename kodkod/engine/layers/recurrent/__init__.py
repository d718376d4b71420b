"""Token mixers that keep a state of fixed size for each sequence, where attention keeps its tokens."""
