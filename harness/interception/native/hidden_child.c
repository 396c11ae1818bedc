// A double fork is not enough, since the program may be a container's first process, which adopts
// every orphan. But wait ignores a child that has no exit signal. Calling exec would give that
// child one, so it never does: it stays a "keeper" process that shares the program's memory, and
// the command runs as the keeper's child.
#include "hidden_child.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mpi_library.h"

enum { KEEPER_STACK_BYTES = 1 << 16 };

typedef struct {
    char **words, **variables;
    int input;
    posix_spawn_file_actions_t streams;
    posix_spawnattr_t attributes;
} Command;

// The keeper shares libc's state with the thread that cloned it, so both wait by a raw system call.
static void await_child(pid_t child) { syscall(SYS_wait4, child, NULL, __WALL, NULL); }

static int keep(void *argument) {
    Command *command = argument;
    pid_t child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int failure = posix_spawn(&child, command->words[0], &command->streams, &command->attributes,
                              command->words, command->variables);
    close(command->input);
    if (!failure) await_child(child);
    return 0;
}

void run_hidden(char **words, char **variables, int input) {
    Command command = {.words = words, .variables = variables, .input = input};
    sigset_t all, none;
    sigfillset(&all), sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &all, NULL);  // No handler of the program may run in the keeper.
    posix_spawnattr_init(&command.attributes);
    posix_spawnattr_setsigmask(&command.attributes, &none);
    posix_spawnattr_setflags(&command.attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&command.streams);
    posix_spawn_file_actions_adddup2(&command.streams, input, STDIN_FILENO);
    posix_spawn_file_actions_addopen(&command.streams, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&command.streams, STDOUT_FILENO, STDERR_FILENO);

    _Alignas(16) char stack[KEEPER_STACK_BYTES];
    pid_t keeper = clone(keep, stack + sizeof stack, CLONE_VM | CLONE_FILES, &command);
    if (keeper < 0) close(input);
    else await_child(keeper);
    posix_spawn_file_actions_destroy(&command.streams);
}

// Runs a hidden command in this process's environment. Call this on a dedicated thread.
EXPORTED void solvemeter_run_hidden(char **words, int input) { run_hidden(words, environ, input); }
