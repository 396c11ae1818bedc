#include "mpi_library.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

Mpi mpi;

void *open_if_mpi(const char *path) {
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    void *function = handle ? dlsym(handle, "PMPI_Comm_rank") : NULL;
    Dl_info home;
    if (function && dladdr(function, &home) && !strcmp(home.dli_fname, path)) return handle;
    if (handle) dlclose(handle);
    return NULL;
}

void *find_mpi_library(void) {
    if (mpi.library) return mpi.library;
    struct link_map *object;
    if (dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &object)) return NULL;
    // Python loads MPI with RTLD_LOCAL, so search every loaded object, not only the global scope.
    for (; object; object = object->l_next) {
        void *handle = dlopen(*object->l_name ? object->l_name : NULL, RTLD_LAZY | RTLD_NOLOAD);
        if (!handle) continue;
        void *function = dlsym(handle, "PMPI_Comm_rank");
        dlclose(handle);
        Dl_info home;
        if (function && dladdr(function, &home))
            return dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    }
    return NULL;
}

static void *function(const char *name) { return dlsym(mpi.library, name); }

// Returns the address of a variable of the MPI library. A program that uses the variable has its
// own copy, which is then the valid one, so the global scope is searched first.
static Word variable(const char *name) {
    return (Word)(dlsym(RTLD_DEFAULT, name) ?: dlsym(mpi.library, name));
}

static bool has_standard_abi(void) {
    int (*abi_version)(int *, int *) = function("PMPI_Abi_get_version"), major = 0, minor;
    return abi_version && abi_version(&major, &minor) == 0 && major > 0;
}

static bool descends_from_mpich(void) {
    const char *makes[] = {"MPICH", "MVAPICH", "Intel(R) MPI", "ParaStation"};
    for (size_t make = 0; make < sizeof makes / sizeof *makes; make++)
        if (strstr(mpi.version, makes[make])) return true;
    return false;
}

static bool choose_family(void) {
    mpi.cartesian = 1, mpi.graph = 2, mpi.handle_bytes = sizeof(Word);
    if (has_standard_abi()) {
        mpi.world = 0x101, mpi.byte = 0x247, mpi.in_place = 1, mpi.status_ignore = 0;
        mpi.proc_null = -3, mpi.root = -4, mpi.status_bytes = 32;
        mpi.cartesian = 211, mpi.graph = 212, mpi.comm_null = 0x100;
    } else if (function("ompi_mpi_comm_world")) {
        mpi.world = variable("ompi_mpi_comm_world"), mpi.byte = variable("ompi_mpi_byte");
        mpi.comm_null = variable("ompi_mpi_comm_null"), mpi.in_place = 1, mpi.status_ignore = 0;
        mpi.proc_null = -2, mpi.root = -4, mpi.status_bytes = 24;
    } else if (descends_from_mpich()) {
        mpi.world = 0x44000000, mpi.byte = 0x4c00010d, mpi.in_place = -1, mpi.status_ignore = 1;
        mpi.proc_null = -1, mpi.root = -3, mpi.status_bytes = 20;
        mpi.comm_null = 0x04000000, mpi.source_in_status = 2;
        mpi.cartesian = 2, mpi.graph = 1, mpi.handle_bytes = sizeof(int);
    } else {
        return false;
    }
    return true;
}

bool identify_mpi(void) {
    if (!(mpi.library = find_mpi_library())) return false;
    int (*library_version)(char *, int *) = function("PMPI_Get_library_version"), length;
    if (!library_version || library_version(mpi.version, &length)) return false;

    mpi.comm_rank = function("PMPI_Comm_rank");
    mpi.comm_size = function("PMPI_Comm_size");
    mpi.comm_remote_size = function("PMPI_Comm_remote_size");
    mpi.comm_test_inter = function("PMPI_Comm_test_inter");
    mpi.comm_group = function("PMPI_Comm_group");
    mpi.comm_remote_group = function("PMPI_Comm_remote_group");
    mpi.group_rank = function("PMPI_Group_rank");
    mpi.group_size = function("PMPI_Group_size");
    mpi.group_translate_ranks = function("PMPI_Group_translate_ranks");
    mpi.group_free = function("PMPI_Group_free");
    mpi.type_extent = function("PMPI_Type_get_extent");
    mpi.type_size = function("PMPI_Type_size_c") ?: function("PMPI_Type_size_x");
    mpi.get_elements = function("PMPI_Get_elements_c") ?: function("PMPI_Get_elements_x");
    mpi.test_cancelled = function("PMPI_Test_cancelled");
    mpi.topo_test = function("PMPI_Topo_test");
    mpi.cartdim_get = function("PMPI_Cartdim_get");
    mpi.cart_shift = function("PMPI_Cart_shift");
    mpi.graph_neighbors_count = function("PMPI_Graph_neighbors_count");
    mpi.dist_graph_neighbors_count = function("PMPI_Dist_graph_neighbors_count");
    return mpi.type_size && mpi.get_elements && choose_family();
}
