// Recording when the threads of OpenMP's teams work, whichever runtime they belong to.
//
// Each place in a team has a lane, with a log of the intervals in which it worked. The thread that
// starts a team keeps its own lane. Lanes belong to places and not to threads, since libgomp starts
// new threads for each nested region.
//
// Waits of a few microseconds get no rows. They are added up and taken off the end of the interval
// around them, so the sums stay exact while a lock in a hot loop does not fill the disk.
#pragma once
#include "threads.h"

typedef struct Lane Lane;
typedef struct Team Team;

// What a thread does in OpenMP. It is in a team only while `serial` equals that team's.
typedef struct {
    Lane *lane;
    Team *team;
    int64_t serial;
    int32_t site;
} Membership;

// A parallel region in progress. The thread that starts it keeps this, usually on its stack.
typedef struct {
    Membership outer, inner;
    int64_t start_ns;
    bool was_working, is_shared;
} Region;

// Starts recording regions, with the calling thread in lane 0.
void start_teams(void);
// Stops recording regions, and notes that the record is incomplete. Returns NULL.
void *abandon_teams(void);
// Prepares a region before the runtime starts its team. Returns false if it is not to be recorded.
bool open_region(Region *region, void *address);
// Each thread of the team calls these around the region's body. A team of one is not recorded.
void join_region(Region *region, int index, int size);
void leave_region(int size);
void close_region(Region *region);

// Ends the calling thread's work, and returns true. Returns false if it was not working in a team.
bool pause_work(void);
// Resumes the calling thread's work, and returns true. Returns false if it was not waiting in a
// team. `lock` is the place in the code where it waited for a lock, or NULL for any other wait.
bool resume_work(void *lock);
