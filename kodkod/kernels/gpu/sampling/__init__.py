"""Sampling in three launches, each with a program for every tile of every row, and none with a sort.

`scores.py` applies bias, penalties and masks. `cut.py` brackets the cuts of top-k and top-p with a histogram.
`draw.py` finds them exactly among the tokens in the bracket, and draws. Whatever programs add up together is an
integer, so no result depends on the order in which they run.
"""
