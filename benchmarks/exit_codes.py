"""How a command can end."""

from solvemeter.harness.errors import HarnessError
from solvemeter.solvers.errors import InputError

SUCCESS, JOB_FAILED, BAD_INPUT = 0, 1, 2
INPUT_ERRORS = (InputError, HarnessError)
