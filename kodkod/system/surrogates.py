"""Mends halves of surrogate pairs in JSON. JavaScript clients write one whenever they cut a text inside an emoji."""

import re

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_BACKSLASH = b"\0\0"  # stands for an escaped one, which begins no other escape. JSON has no zero bytes.


def mended_json(data: bytes) -> bytes:
    """`data`, with U+FFFD for each escape that is half of a pair."""
    if b"\0" in data or not re.search(rb"\\u[dD]", data):
        return data
    return _HALF.sub(rb"\\ufffd", data.replace(b"\\\\", _BACKSLASH)).replace(_BACKSLASH, b"\\\\")
