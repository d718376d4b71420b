"""The error that users see."""


class KodkodError(Exception):
    """A failure that the user can mend. The message names the cause and the fix, and is shown without a traceback."""
