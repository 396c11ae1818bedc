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
    LISTING_EVERY_NS = 10000000,  // how often to look for new threads if no ring reports them
    EXIT_RECORD_BYTES = 32,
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
    pid_t thread;
    // These rings grow when the thread gets or loses a core, and when it creates a thread or ends.
    const volatile Ring *switches, *births;
    uint64_t seen_switches, seen_births;
    bool is_asleep, has_failed, is_kept;
    int64_t checked_at_ns;
    Reading last;
    int opened, descriptors[MAX_EVENTS];
    uint64_t ids[MAX_EVENTS];
} Group;

typedef struct {
    int value_count, event_count, term_count, group_count;
    bool is_pinned;
    Group *groups, *own;  // `own` is the group of the thread that reads, if it has one
    pid_t reader, *left_out;
    int64_t listed_at_ns;
    Counted counted;  // the sums of all readings so far
    Event events[MAX_EVENTS];
    Term terms[MAX_TERMS];
} Set;

static Set *sets[MAX_SETS];
// Held while a set is read or closed. A thread may stop the recording while another is in MPI.
static pthread_mutex_t using_sets = PTHREAD_MUTEX_INITIALIZER;

static __thread pid_t self;  // the calling thread's id, once it has opened or read a set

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

static bool read_once(const Group *group, Reading *reading) {
    // The C library's read is slower than a raw system call, since it is a cancellation point.
    long bytes = syscall(SYS_read, group->descriptors[0], reading, sizeof *reading);
    return bytes > (long)offsetof(Reading, counts);
}

// Starts a group and its copies. Returns 0, or a negated errno.
static int start_group(const Group *group) {
    return ioctl(group->descriptors[0], PERF_EVENT_IOC_ENABLE, 0) ? -errno : 0;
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

// Opens a set's events on a thread, with the flags of `attributes`, but does not start them.
// Returns 0, or a negated errno.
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
    return 0;
}

// Tries the events on the calling thread. Returns 0 if they fit beside the counters that are in use
// already, such as the NMI watchdog's, or else a negated errno. A pinned group that does not fit
// reads as empty.
static int try_events(const Set *set) {
    Group trial = {0};
    int error = open_group(&trial, set, (struct perf_event_attr){.pinned = true}, 0);
    error = error ?: start_group(&trial);
    if (!error && !read_once(&trial, &trial.last)) error = -ENOSPC;
    close_group(&trial);
    return error;
}

// Returns whether the events would have to take turns with others unless they are pinned, as on a
// node that a monitoring service counts all the time.
static bool is_contested(const Set *set) {
    Group trial = {0};
    bool is_read = !open_group(&trial, set, (struct perf_event_attr){0}, 0) &&
                   !start_group(&trial) && read_once(&trial, &trial.last);
    uint64_t waited_ns = trial.last.enabled_ns - trial.last.running_ns;
    is_read = is_read && read_once(&trial, &trial.last);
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

static int count_of(const pid_t *threads) {
    int count = 0;
    while (threads[count]) count++;
    return count;
}

static Group *group_of(const Set *set, pid_t thread) {
    for (Group *group = set->groups; group < set->groups + set->group_count; group++)
        if (group->thread == thread) return group;
    return NULL;
}

// Returns whether a group is known to have no copies, since its thread has created no other.
static bool is_childless(const Group *group) {
    const volatile Ring *ring = group->births;
    if (!ring || !ring->data_head) return ring;
    const volatile struct perf_event_header *first = (void *)((char *)ring + ring->data_offset);
    return ring->data_head == EXIT_RECORD_BYTES && first->type == PERF_RECORD_EXIT;
}

// Reads a group, and returns whether that worked. The kernel gives ECHILD while it takes apart the
// copy of a thread that is ending, which may be after pthread_join has returned.
static bool read_patiently(const Group *group, Reading *reading) {
    for (int attempt = 0; errno = 0, !read_once(group, reading); attempt++) {
        if (errno != ECHILD || group->has_failed || attempt == READING_ATTEMPTS) return false;
        usleep(READING_PAUSE_US);
    }
    return reading->events == (uint64_t)group->opened;
}

static void add_increase(Sums *sums, const Set *set, const Reading *last, const Reading *now) {
    for (const Term *term = set->terms; term < set->terms + set->term_count; term++)
        sums->values[term->value] +=
            term->weight * (now->counts[term->event] - last->counts[term->event]);
    int64_t enabled_ns = now->enabled_ns - last->enabled_ns;
    sums->values[set->value_count] += enabled_ns - (now->running_ns - last->running_ns);
    sums->cpu_ns += enabled_ns;
}

// Adds what a group has counted since its last reading to the set's sums, and returns whether that
// worked. A thread that has slept since then and has no descendants costs no system call, so idle
// threads slow no MPI call.
static bool update_group(Set *set, Group *group, int64_t now_ns) {
    bool is_watched = group->switches && is_childless(group);
    uint64_t switches = is_watched ? group->switches->data_head : 0;
    if (is_watched && group->is_asleep && switches == group->seen_switches) return true;
    if (now_ns - group->checked_at_ns > DESCRIPTOR_TRUSTED_NS) {
        if (!is_still_open(group, 0)) return false;
        group->checked_at_ns = now_ns;
    }
    Reading now;
    group->has_failed = !read_patiently(group, &now);
    // A group's time advances only while one of its threads has a core.
    group->is_asleep = !group->has_failed && now.enabled_ns == group->last.enabled_ns;
    group->seen_switches = switches;
    if (group->has_failed) return false;
    add_increase(&set->counted.all, set, &group->last, &now);
    if (group != set->own || set->counted.is_mixed)
        add_increase(&set->counted.others, set, &group->last, &now);
    memcpy(&group->last, &now, offsetof(Reading, counts) + now.events * sizeof *now.counts);
    return true;
}

// Opens a group, in `groups`, on each of the threads that is neither left out nor has a group that
// is kept. Returns 0, or a negated errno.
static int open_groups(const Set *set, const pid_t *threads, Group *groups, int *count) {
    struct perf_event_attr attributes = {.pinned = set->is_pinned};
    inherit(&attributes, !solvemeter_counts_children());
    for (; *threads; threads++) {
        const Group *earlier = group_of(set, *threads);
        if (is_among(*threads, set->left_out) || (earlier && earlier->is_kept)) continue;
        Group *group = &groups[(*count)++];
        group->thread = *threads;
        group->births = open_ring(DUMMY_EVENT(.task = true), *threads);
        if (*threads != self)
            group->switches = open_ring(DUMMY_EVENT(.context_switch = true), *threads);
        int error = open_group(group, set, attributes, *threads);
        if (error) close_group(group), (*count)--;
        if (error && error != -ESRCH) return error;
    }
    return 0;
}

// Returns 0 if the process has no threads other than `earlier`, or else a negated errno.
static int check_no_births(const pid_t *earlier) {
    pid_t *threads = list_threads();
    int error = threads ? 0 : -ESRCH;
    for (const pid_t *thread = threads; !error && *thread; thread++)
        if (!is_among(*thread, earlier)) error = -EAGAIN;
    free(threads);
    return error;
}

// Lets new groups take over from those of the set that are not kept. The old ones stop first, so
// nothing is counted twice. `groups` has room for the kept ones too.
static void replace_groups(Set *set, Group *groups, int count) {
    Group *end = set->groups + set->group_count;
    for (Group *old = set->groups; old < end; old++)
        if (!old->is_kept && is_still_open(old, 0))
            ioctl(old->descriptors[0], PERF_EVENT_IOC_DISABLE, 0);
    for (Group *group = groups; group < groups + count; group++) start_group(group);
    for (Group *old = set->groups; old < end; old++) {
        if (old->is_kept) {
            groups[count++] = *old;
            continue;
        }
        // Time that was not counted makes the current burst's counts unknown.
        if (!update_group(set, old, wall_ns())) set->counted.all.values[set->value_count]++;
        close_group(old);
    }
    free(set->groups);
    set->groups = groups, set->group_count = count, set->own = group_of(set, set->reader);
}

// Tries once to give every thread a group of its own. Returns 0, or a negated errno and leaves the
// set as it was. A thread that is created meanwhile may or may not have inherited a new group, so
// that gives EAGAIN.
static int try_regrouping(Set *set) {
    pid_t *threads = list_threads();
    // In a container, /proc may number the threads as another PID namespace does.
    if (!threads || !is_among(self, threads)) return free(threads), -ESRCH;
    for (Group *old = set->groups; old < set->groups + set->group_count; old++)
        old->is_kept = is_childless(old) && is_among(old->thread, threads);
    Group *groups = calloc(count_of(threads), sizeof *groups);
    int count = 0, error = groups ? open_groups(set, threads, groups, &count) : -ENOMEM;
    error = error ?: check_no_births(threads);
    for (Group *old = set->groups; old < set->groups + set->group_count; old++)
        if (old->is_kept && !is_childless(old)) error = error ?: -EAGAIN;
    free(threads);
    if (!error) return replace_groups(set, groups, count), 0;
    while (count) close_group(&groups[--count]);
    free(groups);
    return error;
}

static int regroup(Set *set) {
    int error = -EAGAIN;
    for (int attempt = 0; error == -EAGAIN && attempt < OPENING_ATTEMPTS; attempt++)
        error = try_regrouping(set);
    return error;
}

// Returns whether some thread is counted by a copy of another thread's group.
static bool has_copies(const Set *set) {
    pid_t *threads = list_threads(), *thread = threads;
    while (thread && *thread && (group_of(set, *thread) || is_among(*thread, set->left_out)))
        thread++;
    bool is_found = thread && *thread;
    free(threads);
    return is_found;
}

// Makes sure that the calling thread has a group that counts no other thread. This costs no system
// call unless the thread has created another since the last time.
static void separate_reader(Set *set, int64_t now_ns) {
    if (!self) self = own_thread();
    Group *own = set->own;
    if (set->reader != self)
        set->reader = self, own = set->own = group_of(set, self);
    else if (own && own->births ? own->births->data_head == own->seen_births
                                : now_ns - set->listed_at_ns < LISTING_EVERY_NS)
        return;
    if (own && own->births) own->seen_births = own->births->data_head;
    bool is_alone = own && (is_childless(own) || !has_copies(set));
    set->counted.is_mixed = !is_alone && regroup(set);
    set->listed_at_ns = wall_ns();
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

static void free_set(Set *set) {
    while (set->group_count) close_group(&set->groups[--set->group_count]);
    free(set->groups), free(set->left_out), free(set);
}

int solvemeter_open_counters(const char *terms, const pid_t *left_out) {
    int handle = 0;
    while (handle < MAX_SETS && sets[handle]) handle++;
    Set *set = handle < MAX_SETS ? calloc(1, sizeof *set) : NULL;
    if (!set) return -ENOMEM;
    self = own_thread();
    size_t bytes = (count_of(left_out) + 1) * sizeof *left_out;
    if ((set->left_out = malloc(bytes))) memcpy(set->left_out, left_out, bytes);
    int error = set->left_out ? parse_terms(set, terms) ?: try_events(set) : -ENOMEM;
    set->is_pinned = !error && is_contested(set);
    if ((error = error ?: regroup(set))) return free_set(set), error;
    sets[handle] = set;
    return handle;
}

void solvemeter_close_counters(int handle) {
    pthread_mutex_lock(&using_sets);
    free_set(sets[handle]), sets[handle] = NULL;
    pthread_mutex_unlock(&using_sets);
}

static void read_set(int handle, Counted *counted, int64_t now_ns) {
    int earlier_errno = errno;
    pthread_mutex_lock(&using_sets);
    Set *set = sets[handle];
    if ((counted->is_known = set)) {
        separate_reader(set, now_ns);
        for (Group *group = set->groups; group < set->groups + set->group_count; group++)
            counted->is_known &= update_group(set, group, now_ns);
        counted->is_mixed = set->counted.is_mixed;
        copy_sums(&counted->all, &set->counted.all, set->value_count);
        copy_sums(&counted->others, &set->counted.others, set->value_count);
    }
    pthread_mutex_unlock(&using_sets);
    errno = earlier_errno;
}

int solvemeter_read_counters(int handle, long long *values) {
    Counted counted;
    read_set(handle, &counted, wall_ns());
    memcpy(values, counted.all.values, (counters_of(handle).events + 1) * sizeof *values);
    return counted.is_known ? 0 : -1;
}

Counters counters_of(int handle) {
    return (Counters){solvemeter_read_counters, handle, sets[handle]->value_count};
}

void read_counters(const Counters *counters, Counted *counted, int64_t now_ns) {
    if (counters->read == solvemeter_read_counters)
        return read_set(counters->handle, counted, now_ns);
    long long *values = counted->all.values;
    values[counters->events] = 0, counted->all.cpu_ns = counted->others.cpu_ns = UNKNOWN;
    counted->is_known = counters->events && counters->read(counters->handle, values) == 0;
}
