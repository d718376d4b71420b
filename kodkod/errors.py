"""The error that users see."""

from kodkod.terminal import as_text


class KodkodError(Exception):
    """A failure that the user can mend. The message names the cause and the fix, and is shown without a traceback."""

    def __str__(self) -> str:
        """It may quote a download, and whoever catches it may print it."""
        return as_text(super().__str__())


class OutOfMemory(KodkodError):
    """Memory ran out although the plan had room. Other programs may have taken it, and may give it back."""
