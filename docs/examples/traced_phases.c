// Two phases, named with MPI_Pcontrol. The program also builds and runs without solvemeter.
#include <mpi.h>

int main(int argc, char **argv) {
    double numbers[100] = {0};
    MPI_Init(&argc, &argv);
    for (int step = 0; step < 10; step++) {
        MPI_Pcontrol(1, "work");
        double start = MPI_Wtime();
        while (MPI_Wtime() < start + 0.05) continue;
        MPI_Pcontrol(-1, "work");

        MPI_Pcontrol(1, "sum");
        MPI_Allreduce(MPI_IN_PLACE, numbers, 100, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        MPI_Pcontrol(-1, "sum");
    }
    return MPI_Finalize();
}
