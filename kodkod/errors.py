"""The error that users see."""


class KodkodError(Exception):
    """A failure that the user can mend. The message names the cause and the fix, and is shown without a traceback."""


class OutOfMemory(KodkodError):
    """Memory ran out although the plan had room. Other programs may have taken it, and may give it back."""
