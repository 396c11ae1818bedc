"""A child process for the OTF2 library, which either continues or crashes after a failed write."""

import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint64, c_void_p
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

# The arguments of OTF2's error callback: user data, source file, line, function and error code. The
# message that follows them is not declared.
_ERROR_CALLBACK = CFUNCTYPE(c_int, c_void_p, c_char_p, c_uint64, c_char_p, c_int)


def run_in_child_process(write: Callable[[], None]) -> None:
    """Call `write` in a child process, which is terminated at the OTF2 library's first error.

    The child is spawned, so `write` must be picklable. Re-raises any exception from `write`. An
    error in the library, or a crash, raises `OSError`.
    """
    context = get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child_main, args=(write, sender))
    child.start()
    sender.close()
    try:
        error = receiver.recv()
    except EOFError:
        error = OSError("the process that was writing the archive died")
    finally:
        child.kill()
        child.join()
    if error:
        raise error


def _child_main(write: Callable[[], None], parent: Connection) -> None:
    """Call `write`, and send the parent None on success, or else the exception or OTF2 error."""
    import _otf2

    def exit_on_error(*details: Any) -> int:
        if (code := details[-1]) > 0:  # Other codes are warnings.
            parent.send(OSError(_otf2.Error_GetDescription(_otf2.ErrorCode(code))))
            os._exit(1)
        return code

    callback = _ERROR_CALLBACK(exit_on_error)
    _otf2.Config.conf.lib.OTF2_Error_RegisterCallback(callback, None)
    try:
        write()
    except BaseException as error:
        parent.send(error)
    else:
        parent.send(None)
