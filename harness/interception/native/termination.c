// Catching SIGTERM in a Python process whose main thread may be inside MPI, where Python's own
// handlers cannot run. A Python thread of recording/recorder.py waits here for the signal.
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#include "mpi_library.h"

// If that thread cannot get the GIL in this time, the signal terminates the process.
enum { ANSWER_SECONDS = 5 };
enum { NOT_SIGNALLED, HANDLED_BY_PROGRAM, TO_TERMINATE };

static struct sigaction programs;
static volatile sig_atomic_t state, is_handling;
static pid_t watcher;
static sem_t has_changed;
static timer_t deadline;  // This timer sends SIGTERM again when ANSWER_SECONDS have passed.

__attribute__((constructor)) static void make_semaphore(void) { sem_init(&has_changed, 0, 0); }

static void terminate(void) {
    // The first process of a container is immune to every signal that it does not handle.
    if (getpid() == 1) _exit(128 + SIGTERM);
    signal(SIGTERM, SIG_DFL), raise(SIGTERM);
}

static void note_signal(int number, siginfo_t *details, void *context) {
    if (is_handling) return;  // The program's handler has chained back to this one.
    if (programs.sa_handler != SIG_DFL) {
        state = HANDLED_BY_PROGRAM, is_handling = true;
        sem_post(&has_changed);
        if (programs.sa_flags & SA_SIGINFO) programs.sa_sigaction(number, details, context);
        else programs.sa_handler(number);
        is_handling = false;
    } else if (getpid() != watcher || details->si_code == SI_TIMER) {
        // This is a forked child, or the watch has ended, or Python did not respond in time.
        terminate();
    } else if (state != TO_TERMINATE) {
        state = TO_TERMINATE;
        timer_settime(deadline, 0, &(struct itimerspec){.it_value = {ANSWER_SECONDS}}, NULL);
        sem_post(&has_changed);
    }
}

// Installs the handler for SIGTERM, and returns the signal's state. Call this repeatedly: if the
// program has installed a handler meanwhile, this one is put in front of it again.
EXPORTED int solvemeter_watch_termination(void) {
    struct sigaction present;
    sigaction(SIGTERM, NULL, &present);
    struct sigevent again = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    if (watcher != getpid()) timer_create(CLOCK_MONOTONIC, &again, &deadline);
    watcher = getpid();
    if (present.sa_sigaction != note_signal && present.sa_handler != SIG_IGN) {
        programs = present;
        present.sa_sigaction = note_signal;
        present.sa_flags |= SA_SIGINFO | (programs.sa_handler == SIG_DFL ? SA_RESTART : 0);
        sigaction(SIGTERM, &present, NULL);
    }
    return state;
}

// Cancels the deadline, since Python is handling the signal and may take as long as it needs.
EXPORTED void solvemeter_cancel_deadline(void) {
    timer_settime(deadline, 0, &(struct itimerspec){0}, NULL);
}

// Restores the program's handling of SIGTERM, and terminates the process if a SIGTERM is pending.
EXPORTED void solvemeter_stop_watching(void) {
    struct sigaction present;
    sigaction(SIGTERM, NULL, &present);
    if (present.sa_sigaction == note_signal) sigaction(SIGTERM, &programs, NULL);
    if (state == TO_TERMINATE) terminate();
    if (watcher == getpid()) timer_delete(deadline);
    state = NOT_SIGNALLED, watcher = 0;
    sem_post(&has_changed);
}

// Returns after the next SIGTERM, or when the watch has ended.
EXPORTED void solvemeter_await_termination(void) {
    while (sem_wait(&has_changed) && errno == EINTR) continue;
}
