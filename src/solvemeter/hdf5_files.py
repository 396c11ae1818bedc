"""Opening an HDF5 file for reading, even if this process or another already has it open."""

import os
from contextlib import suppress
from pathlib import Path

import h5py

# A dataset or a group keeps its file open after the file's own handle has gone.
_HOLDERS_OF_A_FILE = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP


def open_for_reading(path: Path, cache_bytes: int | None = None) -> h5py.File:
    """Open an HDF5 file for reading without locking it, since many file systems have no locks.

    HDF5 refuses to open a file twice in one process with different flags. If the user's program has
    the file open already, the result is therefore a second handle on that open file.
    """
    already_open = reopen_if_open_here(path)
    if already_open is not None:
        return already_open
    return h5py.File(path, "r", locking=False, rdcc_nbytes=cache_bytes)


def reopen_if_open_here(path: Path) -> h5py.File | None:
    """Return a new handle on an HDF5 file that this process already has open, or else None.

    The file is recognised under any name, if it was opened through h5py.
    """
    status = path.stat()
    for holder in h5py.h5f.get_obj_ids(types=_HOLDERS_OF_A_FILE):
        with suppress(OSError, ValueError, RuntimeError):  # Another thread may have closed it.
            file_id = h5py.h5i.get_file_id(holder)
            if _is_same_file(file_id, status):
                return h5py.File(file_id.reopen())
    return None


def _is_same_file(file_id: h5py.h5f.FileID, status: os.stat_result) -> bool:
    """Return whether an HDF5 handle refers to the file on disk that `status` describes.

    A copy that exists only in memory does not count.
    """
    access = file_id.get_access_plist()
    driver = access.get_driver()
    if driver == h5py.h5fd.SEC2:
        return os.path.samestat(os.fstat(file_id.get_vfd_handle()), status)
    is_written_back = driver == h5py.h5fd.CORE and access.get_fapl_core()[1]
    if driver == h5py.h5fd.STDIO or is_written_back:
        return os.path.samestat(Path(os.fsdecode(file_id.name)).stat(), status)
    return False
