! Calls MPI through each of Fortran's bindings, from lines whose comments name their procedure.
module halo
contains
    subroutine swap(numbers)
        use mpi
        integer :: numbers(:), error
        call MPI_Bcast(numbers, 2, MPI_INTEGER, 0, MPI_COMM_WORLD, error)  ! site: halo::swap
        call MPI_Barrier(MPI_COMM_WORLD, error)  ! site: halo::swap
    end subroutine
end module

subroutine meet()
    include 'mpif.h'
    integer :: error
    call MPI_Barrier(MPI_COMM_WORLD, error)  ! site: meet
end subroutine

program waves
    use halo
    use mpi_f08
    integer :: numbers(4) = 0
    type(MPI_Request) :: sent(1)
    call MPI_Init()  ! site: waves
    call swap(numbers)
    call meet()
    call MPI_Bcast(numbers(::2), 2, MPI_INTEGER, 0, MPI_COMM_WORLD)  ! site: waves
    call MPI_Ibarrier(MPI_COMM_WORLD, sent(1))  ! site: waves
    call MPI_Waitall(1, sent, MPI_STATUSES_IGNORE)  ! site: waves
    call MPI_Finalize()  ! site: waves
end program
