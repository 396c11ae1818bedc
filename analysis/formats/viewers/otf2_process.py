"""OTF2's library, in a process of its own. After a failed write it goes on, or crashes."""

import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint64, c_void_p
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

# The user's data, a file, its line, a function and the error's code. The message is left out.
_ERROR_CALLBACK = CFUNCTYPE(c_int, c_void_p, c_char_p, c_uint64, c_char_p, c_int)


def run_apart(write: Callable[[], None]) -> None:
    """Raises what `write` raises, or an `OSError` for the library's first error."""
    context = get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(write, theirs))
    child.start()
    theirs.close()
    try:
        error = ours.recv()
    except EOFError:
        error = OSError("the process that wrote it has died")
    finally:
        child.kill()
        child.join()
    if error:
        raise error


def _run(write: Callable[[], None], parent: Connection) -> None:
    import _otf2

    def end_on_error(*details: Any) -> int:
        if (code := details[-1]) > 0:  # The others are warnings.
            parent.send(OSError(_otf2.Error_GetDescription(_otf2.ErrorCode(code))))
            os._exit(1)
        return code

    callback = _ERROR_CALLBACK(end_on_error)
    _otf2.Config.conf.lib.OTF2_Error_RegisterCallback(callback, None)
    try:
        write()
    except BaseException as error:
        parent.send(error)
    else:
        parent.send(None)
