// Calls MPI from lines whose comments name their function. Each argument is a plugin to load, call
// and unload, so that the next one gets the same addresses.
#include <dlfcn.h>
#include <mpi.h>

volatile int returns;  // This is counted after a call, so that it does not become a jump.

namespace mesh {
static inline __attribute__((always_inline)) void meet() {
    MPI_Barrier(MPI_COMM_WORLD);  // site: meet
}

template <typename Number> struct Halo {
    Number value;
    __attribute__((noinline)) void swap(int root) {
        MPI_Bcast(&value, 1, MPI_INT, root, MPI_COMM_WORLD);  // site: mesh::Halo<int>::swap(int)
        meet();
        MPI_Bcast(&value, 1, MPI_INT, 1, MPI_COMM_WORLD);  // site: mesh::Halo<int>::swap(int)
        meet();
        returns++;
    }
};
}

int main(int count, char **words) {
    MPI_Init(&count, &words);  // site: main
    mesh::Halo<int>{}.swap(0);
    for (int word = 1; word < count; word++) {
        void *plugin = dlopen(words[word], RTLD_NOW);
        ((void (*)())dlsym(plugin, "run"))();
        dlclose(plugin);
    }
    MPI_Finalize();  // site: main
    return 0;
}
