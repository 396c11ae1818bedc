"""What analysis can raise."""

from solvemeter.harness.errors import HarnessError


class DataError(HarnessError):
    """A file cannot be read, or lacks what was asked of it. The message names the cause."""
