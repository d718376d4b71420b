"""From a conversation to a prompt, and from a reply's text to its thoughts, answer and tool calls.

`prompt.py` renders a conversation up to three times, if its template takes it as it is:

1. With a number in place of each text and call, which shows what the template leaves out. `fitting/` tries other forms
   of the conversation until nothing is.
2. As it is.
3. With marks that show which control tokens are the client's (`controls.py`).
"""
