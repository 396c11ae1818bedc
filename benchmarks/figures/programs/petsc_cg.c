/* Solve HPCG's 27-point Poisson problem with PETSc's CG and its Jacobi preconditioner.
 *
 * Usage: petsc_cg SIDE RTOL. The program prints the iterations and the seconds of the solve. Like
 * solvemeter, it starts from zero and stops on the norm of the unpreconditioned residual.
 */

#include <petscksp.h>

static void add_row(Mat a, PetscInt row, PetscInt side)
{
    PetscInt x = row % side, y = row / side % side, z = row / side / side, count = 0, columns[27];
    PetscScalar values[27];
    for (PetscInt k = PetscMax(0, z - 1); k < PetscMin(side, z + 2); k++)
        for (PetscInt j = PetscMax(0, y - 1); j < PetscMin(side, y + 2); j++)
            for (PetscInt i = PetscMax(0, x - 1); i < PetscMin(side, x + 2); i++, count++) {
                columns[count] = (k * side + j) * side + i;
                values[count] = columns[count] == row ? 26 : -1;
            }
    PetscCallAbort(
        PETSC_COMM_WORLD, MatSetValues(a, 1, &row, count, columns, values, INSERT_VALUES));
}

int main(int argc, char **argv)
{
    PetscInt side = atoi(argv[1]), size = side * side * side, first, last, iterations;
    Mat a;
    Vec x, b;
    KSP cg;
    PC preconditioner;
    PetscCall(PetscInitialize(&argc, &argv, NULL, NULL));
    PetscCall(MatCreateAIJ(
        PETSC_COMM_WORLD, PETSC_DECIDE, PETSC_DECIDE, size, size, 27, NULL, 18, NULL, &a));
    PetscCall(MatGetOwnershipRange(a, &first, &last));
    for (PetscInt row = first; row < last; row++)
        add_row(a, row, side);
    PetscCall(MatAssemblyBegin(a, MAT_FINAL_ASSEMBLY));
    PetscCall(MatAssemblyEnd(a, MAT_FINAL_ASSEMBLY));
    PetscCall(MatCreateVecs(a, &x, &b));
    PetscCall(VecSet(x, 1));
    PetscCall(MatMult(a, x, b));

    PetscCall(KSPCreate(PETSC_COMM_WORLD, &cg));
    PetscCall(KSPSetOperators(cg, a, a));
    PetscCall(KSPSetType(cg, KSPCG));
    PetscCall(KSPGetPC(cg, &preconditioner));
    PetscCall(PCSetType(preconditioner, PCJACOBI));
    PetscCall(KSPSetNormType(cg, KSP_NORM_UNPRECONDITIONED));

    /* One iteration first keeps the set-up and the first touch of the vectors out of the time. */
    PetscCall(KSPSetTolerances(cg, atof(argv[2]), 0, PETSC_DEFAULT, 1));
    PetscCall(KSPSolve(cg, b, x));
    PetscCall(KSPSetTolerances(cg, atof(argv[2]), 0, PETSC_DEFAULT, 100000));
    MPI_Barrier(PETSC_COMM_WORLD);
    double began = MPI_Wtime();
    PetscCall(KSPSolve(cg, b, x));
    double seconds = MPI_Wtime() - began;
    PetscCall(KSPGetIterationNumber(cg, &iterations));
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "result %d %g\n", (int)iterations, seconds));
    return PetscFinalize();
}
