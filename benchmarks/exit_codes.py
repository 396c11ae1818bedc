"""How a command can end."""

SUCCESS, JOB_FAILED, BAD_INPUT = 0, 1, 2
