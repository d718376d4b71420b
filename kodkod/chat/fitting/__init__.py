"""Fits a request to what its chat template can take.

A conversation that a template refuses, or writes only in part, is given the first form that it writes in full:

- Neighbouring turns of one role are merged, and empty assistant turns removed.
- A later system message joins the result before it, or else becomes the user's. The first becomes the user's if it
  would be lost.
- A turn of `...` goes where the user must open, or where roles must alternate.
- Text beside calls gets its own turn. Calls go one a turn, or are written as text.
"""
