! Three threads take turns to sleep with a lock, so two of them wait at any time.
program teams
    use mpi
    use omp_lib
    use iso_c_binding
    implicit none
    interface
        subroutine usleep(microseconds) bind(c)
            import c_int
            integer(c_int), value :: microseconds
        end subroutine
    end interface
    integer(omp_lock_kind) :: lock
    integer :: error
    double precision :: start, useful = 0

    call MPI_Init(error)
    call omp_init_lock(lock)
    !$omp parallel num_threads(3) private(start)
    call omp_set_lock(lock)
    start = omp_get_wtime()
    call usleep(50000)
    useful = useful + omp_get_wtime() - start
    call omp_unset_lock(lock)
    !$omp end parallel
    call MPI_Finalize(error)
    print *, "all", useful
end program
