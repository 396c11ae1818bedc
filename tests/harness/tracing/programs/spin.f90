! Spins on MPI_Test and then on MPI_Testall, for receives that nothing matches.
program spin
    use mpi
    implicit none
    integer :: requests(8), boxes(8), each, error
    logical :: done

    call MPI_Init(error)
    do each = 1, 8
        call MPI_Irecv(boxes(each), 1, MPI_INTEGER, 0, each, MPI_COMM_SELF, requests(each), error)
    end do
    do each = 1, 1000000
        call MPI_Test(requests(1), done, MPI_STATUS_IGNORE, error)
    end do
    do each = 1, 500000
        call MPI_Testall(8, requests, done, MPI_STATUSES_IGNORE, error)
    end do
    do each = 1, 8
        call MPI_Cancel(requests(each), error)
    end do
    call MPI_Waitall(8, requests, MPI_STATUSES_IGNORE, error)
    call MPI_Finalize(error)
end program
