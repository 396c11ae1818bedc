#include "teams.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "definitions.h"

enum {
    SHORT_WAIT_NS = 5000,    // A shorter wait does not end an interval of work,
    MOST_OWED_NS = 50000,    // until such waits add up to this.
    LOG_BYTES = 32 * 1024,
    CACHE_LINE_BYTES = 128,
};

// The rows of the logs, which assembly/thread_work.py reads. An end is UNKNOWN until it is reached.
typedef struct {
    int64_t start_ns, end_ns, lock_ns;
    int32_t site, lock_site;
} WorkRow;
typedef struct {
    int64_t start_ns, end_ns;
    int32_t site;
    int16_t threads, level;
} RegionRow;

struct Lane {
    Log work;
    WorkRow *row;  // the interval in progress, or the last one
    int64_t paused_ns, owed_ns;
    bool is_working;
    bool is_vacant;  // The lane was that of a thread outside any team, which has ended.
    int number, index;
    Team *home;   // the team in which the lane has place `index`, or NULL
    Team *teams;  // the teams that the lane has started, one for each level of nesting
    Lane *next;
};

// The places of all teams that one lane starts at one level of nesting.
struct Team {
    int64_t serial;  // This changes whenever a region ends.
    int level, number;
    Log regions;
    RegionRow *row;  // the region in progress, or the last one
    Team *next;
};

#define LOCAL static __thread __attribute__((tls_model("initial-exec")))
LOCAL Membership me;
LOCAL Lane *own_lane, *last_lane;  // the thread's lane outside any team, and its last within one

static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t vacates_at_exit;
static Lane *lanes;
static int lane_count, traced_recording;
static _Atomic int team_count;
static bool has_failed;

static bool is_recording(void) { return recording == traced_recording && recording && !has_failed; }

static Lane *lane_in_team(void) {
    return me.team && me.serial == me.team->serial && is_recording() ? me.lane : NULL;
}

void *abandon_teams(void) {
    if (!has_failed) define("lost threads", "%ld", wall_ns());
    has_failed = true;
    return NULL;
}

// Returns zeroed memory that shares no cache line with anything else.
static void *allocate(size_t bytes) {
    bytes += CACHE_LINE_BYTES - bytes % CACHE_LINE_BYTES;
    void *memory = aligned_alloc(CACHE_LINE_BYTES, bytes);
    return memory ? memset(memory, 0, bytes) : abandon_teams();
}

static bool has_log(Log *log, const char *content, int number, size_t row_bytes) {
    if (LIKELY(log->head)) return true;
    int earlier_errno = errno;
    if (!open_log(log, (Label){content, number, row_bytes}, LOG_BYTES)) abandon_teams();
    errno = earlier_errno;
    return log->head;
}

// Returns the lane of a place in a team. Without a team, it returns a lane that no thread has.
static Lane *lane_at(Team *team, int index) {
    pthread_mutex_lock(&adding);
    Lane *lane = lanes;
    while (lane && !(team ? lane->home == team && lane->index == index : lane->is_vacant))
        lane = lane->next;
    if (!lane && (lane = allocate(sizeof *lane))) {
        *lane = (Lane){.number = lane_count++, .index = index, .home = team, .next = lanes};
        lanes = lane;
    }
    if (lane) lane->is_vacant = false;
    pthread_mutex_unlock(&adding);
    return lane;
}

static void vacate(void *lane) { ((Lane *)lane)->is_vacant = true; }

static Team *team_of(Lane *lane, int level) {
    Team *team = lane->teams;
    while (team && team->level != level) team = team->next;
    if (!team && (team = allocate(sizeof *team))) {
        *team = (Team){.level = level, .number = team_count++, .next = lane->teams};
        lane->teams = team;
    }
    return team;
}

void start_teams(void) {
    pthread_key_create(&vacates_at_exit, vacate);
    own_lane = lane_at(NULL, 0), traced_recording = recording;
}

static void begin_interval(Lane *lane, int64_t now_ns) {
    if (!has_log(&lane->work, "thread work", lane->number, sizeof(WorkRow))) return;
    lane->row = next_row(&lane->work);
    *lane->row = (WorkRow){now_ns, UNKNOWN, .site = me.site};
    keep_row(&lane->work, now_ns);
    lane->owed_ns = 0, lane->is_working = true;
}

bool pause_work(void) {
    Lane *lane = lane_in_team();
    if (!lane || !lane->is_working) return false;
    lane->paused_ns = wall_ns(), lane->is_working = false;
    lane->row->end_ns = lane->paused_ns - lane->owed_ns;
    return true;
}

bool resume_work(void *lock) {
    Lane *lane = lane_in_team();
    if (!lane || lane->is_working) return false;
    int64_t now_ns = wall_ns(), waited_ns = now_ns - lane->paused_ns;
    WorkRow *row = lane->row;
    if (lock) row->lock_ns += waited_ns;
    // Looking up a site may take a lock itself, so most of a row's short waits go without.
    if (lock && (waited_ns >= SHORT_WAIT_NS || !row->lock_site)) row->lock_site = site_at(lock);
    lane->owed_ns += waited_ns;
    if (waited_ns < SHORT_WAIT_NS && lane->owed_ns < MOST_OWED_NS && row->site == me.site)
        row->end_ns = UNKNOWN, lane->is_working = true;
    else
        begin_interval(lane, now_ns);
    return true;
}

bool open_region(Region *region, void *address) {
    if (!is_recording()) return false;
    Lane *lane = lane_in_team();
    int level = lane ? me.team->level + 1 : 1;
    if (!lane && !own_lane) pthread_setspecific(vacates_at_exit, own_lane = lane_at(NULL, 0));
    if (!lane) lane = own_lane;
    Team *team = lane ? team_of(lane, level) : NULL;
    if (!team) return false;
    *region = (Region){me, {lane, team, team->serial, site_at(address)}};
    region->start_ns = wall_ns();
    return true;
}

// Logs a region as it begins, so that the log has it even if the process is killed inside.
static void log_region(Region *region, int size) {
    Membership *inner = &region->inner;
    Log *log = &inner->team->regions;
    if (!has_log(log, "parallel regions", inner->team->number, sizeof(RegionRow))) return;
    RegionRow *row = inner->team->row = next_row(log);
    *row = (RegionRow){region->start_ns, UNKNOWN, inner->site, size, inner->team->level};
    keep_row(log, region->start_ns);
    region->is_shared = true;
}

void join_region(Region *region, int index, int size) {
    if (size == 1 || !region->inner.team || !is_recording()) return;
    if (!index) region->was_working = pause_work(), log_region(region, size);
    me = region->inner;
    if (index) {
        bool is_as_before = last_lane && last_lane->home == me.team && last_lane->index == index;
        me.lane = last_lane = is_as_before ? last_lane : lane_at(me.team, index);
    }
    if (me.lane) begin_interval(me.lane, wall_ns());
}

void leave_region(int size) {
    if (size > 1) pause_work();
}

void close_region(Region *region) {
    if (!region->is_shared) return;
    Team *team = region->inner.team;
    team->serial++, me = region->outer;
    if (!is_recording()) return;
    int64_t now_ns = team->row->end_ns = wall_ns();
    if (region->was_working) begin_interval(me.lane, now_ns);
}
