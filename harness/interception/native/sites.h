// Numbering the places from which the program calls MPI. Each is defined when it is first seen.
#pragma once
#include <stddef.h>
#include <stdint.h>

// What a wrapper knows of the code that called it.
typedef struct {
    void *address;  // the return address
} Caller;

#define CALLER ((Caller){__builtin_return_address(0)})
#define NO_CALLER ((Caller){NULL})
enum { NO_SITE = 0 };

// Returns the number of a call's site in this process. Call this only during that call, on its
// thread. If the caller is one of MPI's bindings or a profiling library, the site is further up the
// stack. If it is mpi4py, the site is a line of Python.
int32_t site_of(Caller caller);
// Returns the number of the site to which a call returns, without looking at the stack.
int32_t site_at(void *return_address);
// Forgets all sites, so that a new recording defines them again.
void forget_sites(void);
