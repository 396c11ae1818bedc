! The Fortran version of imbalance.c, without polling.
! Its steps alternate between two of MPI's bindings, mpi_f08 and mpif.h.
subroutine add_up_with_mpif(numbers)
    implicit none
    include 'mpif.h'
    double precision :: numbers(100)
    integer :: error
    call MPI_Allreduce(MPI_IN_PLACE, numbers, 100, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, &
                       error)
end subroutine

program imbalance
    use mpi_f08
    implicit none
    double precision :: numbers(100) = 0, worked = 0, began, start, seconds
    character(32) :: argument
    integer :: rank, step
    call MPI_Init()
    began = MPI_Wtime()
    call get_command_argument(1, argument)
    read (argument, *) seconds
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    do step = 1, 10
        start = MPI_Wtime()
        do while (MPI_Wtime() < start + (rank + 1) * seconds)
        end do
        worked = worked + MPI_Wtime() - start
        if (mod(step, 2) == 0) then
            call add_up_with_mpif(numbers)
        else
            call MPI_Allreduce(MPI_IN_PLACE, numbers, 100, MPI_DOUBLE_PRECISION, MPI_SUM, &
                               MPI_COMM_WORLD)
        end if
    end do
    print '(2f12.6)', worked, MPI_Wtime() - began
    call MPI_Finalize()
end program
