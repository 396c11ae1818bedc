#include "counters.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "descriptors.h"
#include "instruments.h"

enum {
    MAX_SETS = 16,
    MAX_TERMS = 256,
    MAX_VALUES = MAX_EVENTS - 1,  // A burst's last column is the CPU time of the counted threads.
    // A group's descriptor is checked again after this long. In less time, no program can close it
    // and open enough files to reuse its number.
    DESCRIPTOR_TRUSTED_NS = 200000,
    OPENING_ATTEMPTS = 20,
    READING_ATTEMPTS = 10000,  // On a busy node, a thread that is ending may wait long for a core.
    READING_PAUSE_US = 50,
    INHERIT_THREAD_BIT = 35,  // This flag of perf_event_attr has no name in older headers.
};

typedef struct {
    uint32_t type, excluded;
    uint64_t config, config1, config2;
} Event;

typedef struct {
    int value, event;
    long long weight;
} Term;

// What the kernel returns for a group.
typedef struct {
    uint64_t events, enabled_ns, running_ns, counts[MAX_EVENTS];
} Reading;

// The events of one thread and of its descendants.
typedef struct {
    // These rings grow when the thread gets or loses a core, and when it creates a thread.
    const volatile Ring *switches, *births;
    uint64_t seen_switches;
    bool is_asleep, has_failed;
    int64_t checked_at_ns;
    Reading last;
    int opened, descriptors[MAX_EVENTS];
    uint64_t ids[MAX_EVENTS];
} Group;

typedef struct {
    int value_count, event_count, term_count, group_count;
    bool is_pinned;
    Group *groups;
    Event events[MAX_EVENTS];
    Term terms[MAX_TERMS];
} Set;

static Set *sets[MAX_SETS];
// Held while a set is read or closed. A thread may stop the recording while another is in MPI.
static pthread_mutex_t using_sets = PTHREAD_MUTEX_INITIALIZER;

static pid_t own_thread(void) { return syscall(SYS_gettid); }

static void inherit(struct perf_event_attr *attributes, bool by_threads_only) {
    uint64_t flags;
    char *place = (char *)&attributes->read_format + sizeof attributes->read_format;
    attributes->inherit = true;
    memcpy(&flags, place, sizeof flags);
    flags |= (uint64_t)by_threads_only << INHERIT_THREAD_BIT;
    memcpy(place, &flags, sizeof flags);
}

bool solvemeter_counts_children(void) {
    struct perf_event_attr dummy = DUMMY_EVENT();
    inherit(&dummy, true);
    int descriptor = open_event(dummy, 0, -1, -1);
    if (descriptor >= 0) close(descriptor);
    return descriptor == -EINVAL;
}

// Returns whether a descriptor is still the group's. The program may have closed it.
static bool is_still_open(const Group *group, int event) {
    uint64_t id;
    return !ioctl(group->descriptors[event], PERF_EVENT_IOC_ID, &id) && id == group->ids[event];
}

static bool read_once(Group *group) {
    // The C library's read is slower than a raw system call, since it is a cancellation point.
    long bytes = syscall(SYS_read, group->descriptors[0], &group->last, sizeof group->last);
    return bytes > (long)offsetof(Reading, counts);
}

static void close_group(Group *group) {
    while (group->opened--)
        if (is_still_open(group, group->opened)) close(group->descriptors[group->opened]);
    close_ring(group->switches), close_ring(group->births);
    *group = (Group){0};
}

// Adds an event to a thread's group. Returns 0, or a negated errno.
static int add_event(Group *group, struct perf_event_attr attributes, pid_t thread) {
    int leader = group->opened ? group->descriptors[0] : -1;
    attributes.disabled = leader < 0, attributes.pinned &= leader < 0;
    int opened = open_event(attributes, thread, -1, leader);
    if (opened == -EINVAL && leader >= 0) {
        // The kernel gives the same error for a bad event and for a group that is too large.
        int alone = open_event(attributes, thread, -1, -1);
        if (alone >= 0) return close(alone), -ENOSPC;
    }
    if (opened < 0) return opened;
    int descriptor = move_aside(opened);
    if (descriptor < 0) return close(opened), -EMFILE;
    ioctl(descriptor, PERF_EVENT_IOC_ID, &group->ids[group->opened]);
    group->descriptors[group->opened++] = descriptor;
    return 0;
}

// Opens and starts a set's events on a thread, with the flags of `attributes`. Returns 0, or a
// negated errno.
static int open_group(Group *group, const Set *set, struct perf_event_attr attributes,
                      pid_t thread) {
    attributes.read_format =
        PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
    for (const Event *event = set->events; event < set->events + set->event_count; event++) {
        attributes.type = event->type, attributes.config = event->config;
        attributes.config1 = event->config1, attributes.config2 = event->config2;
        attributes.exclude_user = event->excluded & 1;
        attributes.exclude_kernel = event->excluded >> 1 & 1;
        attributes.exclude_hv = event->excluded >> 2 & 1;
        int error = add_event(group, attributes, thread);
        if (error) return error;
    }
    return ioctl(group->descriptors[0], PERF_EVENT_IOC_ENABLE, 0) ? -errno : 0;
}

// Tries the events on the calling thread. Returns 0 if they fit beside the counters that are in use
// already, such as the NMI watchdog's, or else a negated errno. A pinned group that does not fit
// reads as empty.
static int try_events(const Set *set) {
    Group trial = {0};
    int error = open_group(&trial, set, (struct perf_event_attr){.pinned = true}, 0);
    if (!error && !read_once(&trial)) error = -ENOSPC;
    close_group(&trial);
    return error;
}

// Returns whether the events would have to take turns with others unless they are pinned, as on a
// node that a monitoring service counts all the time.
static bool is_contested(const Set *set) {
    Group trial = {0};
    bool is_read = !open_group(&trial, set, (struct perf_event_attr){0}, 0) && read_once(&trial);
    uint64_t waited_ns = trial.last.enabled_ns - trial.last.running_ns;
    is_read = is_read && read_once(&trial);
    bool waits = is_read && trial.last.enabled_ns - trial.last.running_ns != waited_ns;
    close_group(&trial);
    return waits;
}

static int is_thread(const struct dirent *entry) { return entry->d_name[0] != '.'; }

// Returns the ids of this process's threads, ending with 0, which the caller frees. On failure it
// returns NULL.
static pid_t *list_threads(void) {
    struct dirent **entries;
    int count = scandir("/proc/self/task", &entries, is_thread, NULL);
    if (count < 0) return NULL;
    pid_t *threads = calloc(count + 1, sizeof *threads);
    for (int entry = 0; entry < count; free(entries[entry++]))
        if (threads) threads[entry] = atoi(entries[entry]->d_name);
    free(entries);
    return threads;
}

static bool is_among(pid_t thread, const pid_t *threads) {
    while (*threads && *threads != thread) threads++;
    return *threads;
}

static void close_groups(Set *set) {
    while (set->group_count) close_group(&set->groups[--set->group_count]);
    free(set->groups), set->groups = NULL;
}

// Opens a group on each of the threads, unless it is left out. Returns 0, or a negated errno.
static int open_groups(Set *set, const pid_t *threads, const pid_t *left_out) {
    int count = 0;
    while (threads[count]) count++;
    // In a container, /proc may number the threads as another PID namespace does.
    if (!is_among(own_thread(), threads)) return -ESRCH;
    if (!(set->groups = calloc(count, sizeof *set->groups))) return -ENOMEM;
    struct perf_event_attr attributes = {.pinned = set->is_pinned};
    inherit(&attributes, !solvemeter_counts_children());
    for (; *threads; threads++) {
        if (is_among(*threads, left_out)) continue;
        Group *group = &set->groups[set->group_count++];
        if (*threads != own_thread()) {
            group->switches = open_ring(DUMMY_EVENT(.context_switch = true), *threads);
            group->births = open_ring(DUMMY_EVENT(.task = true), *threads);
        }
        int error = open_group(group, set, attributes, *threads);
        if (error) close_group(group), set->group_count--;
        if (error && error != -ESRCH) return error;
    }
    return 0;
}

// Opens the groups of all threads. Returns 0, or a negated errno. A thread that is created
// meanwhile may or may not have inherited a group, so that gives EAGAIN.
static int open_on_all_threads(Set *set, const pid_t *left_out) {
    pid_t *before = list_threads();
    int error = before ? open_groups(set, before, left_out) : -ESRCH;
    pid_t *after = error ? NULL : list_threads();
    if (!error && !after) error = -ESRCH;
    for (const pid_t *thread = after; !error && *thread; thread++)
        if (!is_among(*thread, before)) error = -EAGAIN;
    if (error) close_groups(set);
    free(before), free(after);
    return error;
}

// Fills in a set's terms and their distinct events. Returns 0, or a negated errno.
static int parse_terms(Set *set, const char *text) {
    for (int length; *text; text += length) {
        Term term = {0};
        Event event = {0};
        length = 0;
        sscanf(text, "%d,%lld,%u,%lu,%lu,%lu,%u;%n", &term.value, &term.weight, &event.type,
               &event.config, &event.config1, &event.config2, &event.excluded, &length);
        if (!length || term.value < 0) return -EINVAL;
        while (term.event < set->event_count &&
               memcmp(&set->events[term.event], &event, sizeof event))
            term.event++;
        if (term.value >= MAX_VALUES || term.event == MAX_EVENTS || set->term_count == MAX_TERMS)
            return -ENOSPC;
        if (term.event == set->event_count) set->events[set->event_count++] = event;
        if (term.value >= set->value_count) set->value_count = term.value + 1;
        set->terms[set->term_count++] = term;
    }
    return set->term_count ? 0 : -EINVAL;
}

int solvemeter_open_counters(const char *terms, const pid_t *left_out) {
    int handle = 0;
    while (handle < MAX_SETS && sets[handle]) handle++;
    Set *set = handle < MAX_SETS ? calloc(1, sizeof *set) : NULL;
    if (!set) return -ENOMEM;
    int error = parse_terms(set, terms) ?: try_events(set) ?: -EAGAIN;
    set->is_pinned = error == -EAGAIN && is_contested(set);
    for (int attempt = 0; error == -EAGAIN && attempt < OPENING_ATTEMPTS; attempt++)
        error = open_on_all_threads(set, left_out);
    if (error) return free(set), error;
    sets[handle] = set;
    return handle;
}

void solvemeter_close_counters(int handle) {
    pthread_mutex_lock(&using_sets);
    close_groups(sets[handle]);
    free(sets[handle]), sets[handle] = NULL;
    pthread_mutex_unlock(&using_sets);
}

// Reads a group, and returns whether that worked. The kernel gives ECHILD while it takes apart the
// copy of a thread that is ending, which may be after pthread_join has returned.
static bool read_patiently(Group *group) {
    for (int attempt = 0; errno = 0, !read_once(group); attempt++) {
        if (errno != ECHILD || group->has_failed || attempt == READING_ATTEMPTS) return false;
        usleep(READING_PAUSE_US);
    }
    return true;
}

// Brings a group's last reading up to date, and returns whether that worked. A thread that has
// slept since then and has no descendants costs no system call, so idle threads slow no MPI call.
static bool update_group(Group *group, int64_t now_ns) {
    bool is_watched = group->switches && group->births && !group->births->data_head;
    uint64_t switches = is_watched ? group->switches->data_head : 0;
    if (is_watched && group->is_asleep && switches == group->seen_switches) return true;
    if (now_ns - group->checked_at_ns > DESCRIPTOR_TRUSTED_NS) {
        if (!is_still_open(group, 0)) return false;
        group->checked_at_ns = now_ns;
    }
    // A group's time advances only while one of its threads has a core.
    uint64_t earlier_ns = group->last.enabled_ns;
    group->has_failed = !read_patiently(group) || group->last.events != (uint64_t)group->opened;
    group->is_asleep = !group->has_failed && group->last.enabled_ns == earlier_ns;
    group->seen_switches = switches;
    return !group->has_failed;
}

static void read_set(Set *set, Counted *counted, int64_t now_ns) {
    int earlier_errno = errno;
    memset(counted->values, 0, (set->value_count + 1) * sizeof *counted->values);
    counted->is_known = true, counted->cpu_ns = 0;
    for (Group *group = set->groups; group < set->groups + set->group_count; group++) {
        counted->is_known &= update_group(group, now_ns);
        const Reading *last = &group->last;
        for (const Term *term = set->terms; term < set->terms + set->term_count; term++)
            counted->values[term->value] += term->weight * last->counts[term->event];
        counted->values[set->value_count] += last->enabled_ns - last->running_ns;
        counted->cpu_ns += last->enabled_ns;
    }
    errno = earlier_errno;
}

int solvemeter_read_counters(int handle, long long *values) {
    Counted counted;
    Counters counters = counters_of(handle);
    read_counters(&counters, &counted, wall_ns());
    memcpy(values, counted.values, (counters.events + 1) * sizeof *values);
    return counted.is_known ? 0 : -1;
}

Counters counters_of(int handle) {
    return (Counters){solvemeter_read_counters, handle, sets[handle]->value_count};
}

void read_counters(const Counters *counters, Counted *counted, int64_t now_ns) {
    if (counters->read == solvemeter_read_counters) {
        pthread_mutex_lock(&using_sets);
        counted->is_known = false;
        if (sets[counters->handle]) read_set(sets[counters->handle], counted, now_ns);
        pthread_mutex_unlock(&using_sets);
        return;
    }
    counted->values[counters->events] = 0, counted->cpu_ns = UNKNOWN;
    counted->is_known = counters->events && counters->read(counters->handle, counted->values) == 0;
}
