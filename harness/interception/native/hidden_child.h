// Running a command as a descendant that the program's own calls of wait do not see.
#pragma once

// Runs a command to its end, in a session of its own and with the environment `variables`. The
// command reads `input`, which is closed here, and its output is discarded. All signals of the
// calling thread stay blocked afterwards.
void run_hidden(char **words, char **variables, int input);
