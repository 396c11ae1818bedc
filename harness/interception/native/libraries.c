#include "libraries.h"

#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "definitions.h"
#include "journal.h"

typedef struct dl_phdr_info Object;

static Library *libraries;  // the newest first
static _Atomic uint64_t noticed_unloads;
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;

static uint64_t mixed_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (const uint8_t *byte = bytes; count--; byte++) hash = mixed(hash, *byte);
    return hash;
}

// Copies the build id, in hexadecimal, if it is among the notes of a segment.
static void read_build_id(const Object *object, const Elf64_Phdr *notes, Library *library) {
    const uint8_t *next = (uint8_t *)(object->dlpi_addr + notes->p_vaddr);
    const uint8_t *end = next + notes->p_memsz;
    size_t slack = notes->p_align == 8 ? 7 : 3;
    while (next + sizeof(Elf64_Nhdr) <= end) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)next;
        const uint8_t *content = next + ((sizeof *note + note->n_namesz + slack) & ~slack);
        next = content + ((note->n_descsz + slack) & ~slack);
        if (next > end || note->n_type != NT_GNU_BUILD_ID || note->n_namesz != sizeof "GNU" ||
            memcmp(note + 1, "GNU", sizeof "GNU") || 2 * note->n_descsz >= sizeof library->build_id)
            continue;
        for (size_t byte = 0; byte < note->n_descsz; byte++)
            sprintf(library->build_id + 2 * byte, "%02x", content[byte]);
    }
}

// Describes a loaded object. The name stays the dynamic linker's own string.
static Library described(const Object *object) {
    Library library = {.base = object->dlpi_addr, .start = -1, .name = (char *)object->dlpi_name};
    const Elf64_Phdr *parts = object->dlpi_phdr;
    for (const Elf64_Phdr *part = parts; part < parts + object->dlpi_phnum; part++) {
        uintptr_t start = library.base + part->p_vaddr;
        if (part->p_type == PT_NOTE) read_build_id(object, part, &library);
        if (part->p_type == PT_GNU_EH_FRAME) library.frame_index = (const uint8_t *)start;
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
        if (start < library.start) library.start = start;
        library.end = start + part->p_memsz;
    }
    uint64_t hash = mixed_bytes(library.base, parts, object->dlpi_phnum * sizeof *parts);
    hash = mixed_bytes(hash, library.build_id, strlen(library.build_id));
    library.fingerprint = mixed_bytes(hash, library.name, strlen(library.name));
    return library;
}

// Describes the object that has code at `start` of the library, in place of that library.
static int describe_if_wanted(Object *object, size_t size, void *wanted) {
    Library *library = wanted;
    const Elf64_Phdr *parts = object->dlpi_phdr;
    for (const Elf64_Phdr *part = parts; part < parts + object->dlpi_phnum; part++) {
        bool is_code = part->p_type == PT_LOAD && part->p_flags & PF_X;
        if (!is_code || library->start - object->dlpi_addr - part->p_vaddr >= part->p_memsz)
            continue;
        *library = described(object);
        return (library->name = strdup(library->name)) ? 1 : -1;
    }
    return 0;
}

static bool find_loaded(uintptr_t address, Library *library) {
    library->start = address;
    return dl_iterate_phdr(describe_if_wanted, library) > 0;
}

// Returns the path of the file that is mapped at `address`, which the caller frees, or NULL. Unlike
// the dynamic linker's name, it is absolute, and ends in " (deleted)" if the file was replaced.
static char *mapped_path(uintptr_t address) {
    char *line = NULL, *path = NULL;
    size_t room;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && !path && getline(&line, &room, maps) > 0) {
        uintptr_t start, end;
        int column = 0;
        sscanf(line, "%lx-%lx %*s %*s %*s %*s %n", &start, &end, &column);
        if (column && start <= address && address < end)
            path = strndup(line + column, strcspn(line + column, "\n"));
    }
    if (maps) fclose(maps);
    free(line);
    return path;
}

static void define_library(Library *library) {
    char *mapped = mapped_path(library->start);
    const char *path = mapped && *mapped ? mapped : library->name;
    const char *deleted = strstr(path, " (deleted)");
    struct stat file;
    if (*path != '/' || stat(path, &file)) file = (struct stat){.st_size = UNKNOWN};
    char *json = quoted(path, deleted ? (size_t)(deleted - path) : strlen(path));
    define("library", "%d,%s,\"%s\",%ld,%ld", library->number, json, library->build_id,
           file.st_size, file.st_mtim.tv_sec * 1000000000 + file.st_mtim.tv_nsec);
    free(json), free(mapped);
    library->is_defined = true;
}

static Library *add_library(uintptr_t address) {
    Library found, *library;
    if (!find_loaded(address, &found)) return NULL;
    if (!(library = malloc(sizeof *library))) return free(found.name), NULL;
    *library = found;
    library->number = libraries ? libraries->number + 1 : 1, library->next = libraries;
    return libraries = library;
}

const Library *library_at(uintptr_t address) {
    pthread_mutex_lock(&listing);
    Library *library = libraries;
    while (library && (library->is_unloaded || address < library->start || address >= library->end))
        library = library->next;
    library = library ?: add_library(address);
    if (library && !library->is_defined) define_library(library);
    pthread_mutex_unlock(&listing);
    return library;
}

static int count_unloads(Object *object, size_t size, void *unloads) {
    *(uint64_t *)unloads = object->dlpi_subs;
    return 1;
}

uint64_t notice_unloading(void) {
    uint64_t unloads;
    dl_iterate_phdr(count_unloads, &unloads);
    if (LIKELY(unloads == noticed_unloads)) return unloads;
    pthread_mutex_lock(&listing);
    for (Library *library = libraries; library; library = library->next) {
        Library present;
        bool is_found = !library->is_unloaded && find_loaded(library->start, &present);
        library->is_unloaded = !is_found || present.fingerprint != library->fingerprint;
        if (is_found) free(present.name);
    }
    noticed_unloads = unloads;
    pthread_mutex_unlock(&listing);
    return unloads;
}

int32_t last_library(void) {
    pthread_mutex_lock(&listing);
    int32_t number = libraries ? libraries->number : 0;
    pthread_mutex_unlock(&listing);
    return number;
}

void forget_libraries(void) {
    pthread_mutex_lock(&listing);
    for (Library *library = libraries; library; library = library->next)
        library->is_defined = false;
    pthread_mutex_unlock(&listing);
}
