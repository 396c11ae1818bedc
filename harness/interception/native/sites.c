#include "sites.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "definitions.h"
#include "journal.h"

// A site's number is its slot in this hash table, plus 1.
enum { SLOTS = 16381 };

static void *addresses[SLOTS];
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

static void define_site(int32_t site, void *address) {
    Dl_info home;
    if (!dladdr(address, &home)) return;
    char *library = quoted(home.dli_fname, strlen(home.dli_fname));
    define("site", "%d,%s,%td", site, library, (char *)address - (char *)home.dli_fbase);
    free(library);
}

int32_t site_of(Caller caller) {
    size_t slot = (uintptr_t)caller.address % SLOTS;
    for (int probe = 0; caller.address && probe < SLOTS; probe++, slot = (slot + 1) % SLOTS) {
        if (!addresses[slot]) {
            pthread_mutex_lock(&adding);
            if (!addresses[slot]) define_site(slot + 1, addresses[slot] = caller.address);
            pthread_mutex_unlock(&adding);
        }
        if (addresses[slot] == caller.address) return slot + 1;
    }
    return NO_SITE;
}

void forget_sites(void) { memset(addresses, 0, sizeof addresses); }
