// Numbering the contexts in which ranks communicate: communicators, files, windows and persistent
// collective operations. Each is written to the log of definitions with its members.
//
// The numbers are the process's own, and no rank tells another of them. All members of a context
// create it together, so the assembler knows it as the nth that was created with those members.
#pragma once
#include "mpi_library.h"

enum { NO_CONTEXT = -1 };

// Forgets all contexts for a new recording, and defines the world and this process's rank in it.
void forget_contexts(void);
// Forgets the communicator to which `pointer` points, since MPI is about to free it.
void forget_communicator(Word pointer);

// Each of these returns a context, or NO_CONTEXT. A communicator whose creation was not recorded is
// defined at its first use.
int context_of_communicator(Word comm);
int context_of_file(Word file);
int context_of_window(Word window);

// Each of these defines a context that MPI has just created, and returns it. `pointer` points to
// its handle. All but the first have the members of the communicator `parent`.
int new_communicator(Word pointer);
int new_duplicate(Word parent, Word pointer);
int new_file(Word parent, Word pointer);
int new_window(Word parent, Word pointer);
int new_operation(Word parent);
