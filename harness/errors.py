"""What the harness can raise."""


class HarnessError(ValueError):
    """An option or a file cannot be used. The message names the cause and the remedy."""


class Unavailable(Exception):
    """A meter or a counter is not to be had here. It is recorded, and the run goes on."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy
