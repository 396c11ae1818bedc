// Exporting the wrappers would work only if this library were loaded first, and would offer
// functions that the MPI library lacks. So the addresses that the dynamic linker has already
// resolved are replaced, and so are those in the MPI library's symbol table, from which it resolves
// later ones. Fortran's bindings call the C functions, as MPI_ or as PMPI_, so they need nothing
// more.
#include "redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct dl_phdr_info Object;

static const char *failure;

static int by_name(const void *name, const void *entry) {
    return strcmp(name, ((const Wrapped *)entry)->profiling_name + 1);
}

// Returns the wrapper for a symbol, or NULL unless `address` is the MPI library's own function. So
// a profiling tool that intercepts the function keeps doing so.
static void *wrapper_for(const char *name, uintptr_t address) {
    name += *name == 'P';
    if (strncmp(name, "MPI", 3)) return NULL;
    const Wrapped *entry = bsearch(name, wrapped, wrapped_count, sizeof *wrapped, by_name);
    bool is_original = entry && address &&
                       ((void *)address == *entry->original || (void *)address == entry->alias);
    return is_original ? entry->wrapper : NULL;
}

static uintptr_t page_of(uintptr_t address) { return address - address % getpagesize(); }

static int protection_at(const Object *object, uintptr_t address) {
    int protection = PROT_READ;
    for (const Elf64_Phdr *part = object->dlpi_phdr;
         part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        uintptr_t start = object->dlpi_addr + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_GNU_RELRO && page_of(start) <= address && address < page_of(end))
            return PROT_READ;
        if (part->p_type == PT_LOAD && start <= address && address < end)
            protection |= (part->p_flags & PF_W ? PROT_WRITE : 0) |
                          (part->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
}

// Makes some bytes of one segment writable, or restores their original protection.
static bool allow_writing(const Object *object, void *start, size_t bytes, bool is_allowed) {
    uintptr_t address = (uintptr_t)start, page = page_of(address);
    int own = protection_at(object, address), wanted = is_allowed ? own | PROT_WRITE : own;
    if (own & PROT_WRITE || !mprotect((void *)page, address + bytes - page, wanted)) return true;
    failure = "the system does not allow MPI calls to be redirected";
    return false;
}

static uintptr_t dynamic_value(const Object *object, Elf64_Sxword tag) {
    for (int part = 0; part < object->dlpi_phnum; part++) {
        if (object->dlpi_phdr[part].p_type != PT_DYNAMIC) continue;
        const Elf64_Dyn *entry = (void *)(object->dlpi_addr + object->dlpi_phdr[part].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
}

// Returns the address of a dynamic table. Some dynamic linkers store an address, others an offset.
static void *dynamic_table(const Object *object, Elf64_Sxword tag) {
    uintptr_t place = dynamic_value(object, tag);
    return (void *)(place && place < object->dlpi_addr ? object->dlpi_addr + place : place);
}

// Returns the number of dynamic symbols, which only the hash table shows: the last symbol ends the
// chain of the last bucket.
static uint32_t count_symbols(const Object *object) {
    const uint32_t *table = dynamic_table(object, DT_GNU_HASH);
    if (!table) return ((const uint32_t *)dynamic_table(object, DT_HASH))[1];
    uint32_t buckets = table[0], first_hashed = table[1], bloom_words = table[2], last = 0;
    const uint32_t *bucket = table + 4 + 2 * bloom_words, *chain = bucket + buckets;
    for (uint32_t place = 0; place < buckets; place++)
        if (bucket[place] > last) last = bucket[place];
    while (!(chain[last - first_hashed] & 1)) last++;
    return last + 1;
}

// The dynamic linker's handle on a library is its link map.
static bool is_mpi_library(const Object *object) {
    return object->dlpi_addr == ((struct link_map *)mpi.library)->l_addr;
}

// Makes a symbol of a library stand for a function that is outside that library.
static void point_at(const Object *object, Elf64_Sym *symbol, void *function) {
    symbol->st_value = (uintptr_t)function - object->dlpi_addr;
#ifdef __powerpc64__
    // For the library's calls to its own functions, the dynamic linker adds this offset to skip the
    // code that sets the table of contents (TOC) register. A function elsewhere needs that code.
    symbol->st_other &= ~STO_PPC64_LOCAL_MASK;
#endif
}

static int redirect_definitions(Object *object, size_t size, void *wanted) {
    const Redirection *change = wanted;
    if (object->dlpi_addr != ((struct link_map *)change->library)->l_addr) return 0;
    Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB), *end = symbols + count_symbols(object);
    const char *names = dynamic_table(object, DT_STRTAB);
    size_t bytes = (end - symbols) * sizeof *symbols;
    if (!allow_writing(object, symbols, bytes, true)) return 1;
    for (Elf64_Sym *symbol = symbols; symbol < end; symbol++) {
        uintptr_t address = object->dlpi_addr + symbol->st_value;
        void *wrapper = change->wrapper_for(names + symbol->st_name, address);
        if (wrapper) point_at(object, symbol, wrapper);
    }
    allow_writing(object, symbols, bytes, false);
    return 1;
}

static void redirect_relocations(const Object *object, const Redirection *change, int table_tag,
                                 int size_tag) {
    const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    const Elf64_Rela *uses = dynamic_table(object, table_tag);
    size_t count = dynamic_value(object, size_tag) / sizeof *uses;
    for (size_t use = 0; use < count; use++) {
        const char *name = names + symbols[ELF64_R_SYM(uses[use].r_info)].st_name;
        uintptr_t *word = (uintptr_t *)(object->dlpi_addr + uses[use].r_offset);
        void *wrapper = strcasestr(name, "mp") ? change->wrapper_for(name, *word) : NULL;
        if (!wrapper || !allow_writing(object, word, sizeof *word, true)) continue;
        *word = (uintptr_t)wrapper;
        allow_writing(object, word, sizeof *word, false);
    }
}

static int redirect_uses(Object *object, size_t size, void *change) {
    redirect_relocations(object, change, DT_RELA, DT_RELASZ);
    redirect_relocations(object, change, DT_JMPREL, DT_PLTRELSZ);
    return 0;
}

void redirect_library(Redirection change) {
    dl_iterate_phdr(redirect_definitions, &change);
    dl_iterate_phdr(redirect_uses, &change);
}

typedef struct {
    const char *name;
    void *replacement;
} Redefinition;

static int redefine_symbol(Object *object, size_t size, void *wanted) {
    const Redefinition *change = wanted;
    if (!is_mpi_library(object)) return 0;
    Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB), *end = symbols + count_symbols(object);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (Elf64_Sym *symbol = symbols; symbol < end; symbol++) {
        if (!symbol->st_value || strcmp(names + symbol->st_name, change->name)) continue;
        if (!allow_writing(object, symbol, sizeof *symbol, true)) break;
        point_at(object, symbol, change->replacement);
        allow_writing(object, symbol, sizeof *symbol, false);
    }
    return 1;
}

void *redefine_in_mpi(const char *name, void *replacement) {
    void *original = dlsym(mpi.library, name);
    dl_iterate_phdr(redefine_symbol, &(Redefinition){name, replacement});
    return original;
}

void redirect_calls(void) {
    static bool is_done;
    if (is_done) return;
    is_done = true;
    for (Wrapped *entry = wrapped; entry < wrapped + wrapped_count; entry++) {
        entry->alias = dlsym(mpi.library, entry->profiling_name + 1);
        *entry->original = dlsym(mpi.library, entry->profiling_name) ?: entry->alias;
    }
    redirect_library((Redirection){mpi.library, wrapper_for});
}

const char *solvemeter_redirect(void) {
    static bool is_done;
    if (is_done) return failure;
    is_done = true;
    if (!identify_mpi())
        return failure = "MPI is not a shared library of a family that solvemeter knows";
    redirect_calls();
    return failure;
}
