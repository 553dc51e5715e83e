"""Tell whether a file is still being written."""

import fcntl
import signal
from pathlib import Path


def has_writer(path: Path) -> bool:
    """Whether some process has the file open for writing.

    Linux gives no read lease on such a file, in whatever container. It gives none on another user's
    file either, and then the open files of the processes that we can see are searched.
    """
    if not hasattr(fcntl, "F_SETLEASE") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            # A writer that comes in this instant breaks the lease, by default with a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        import psutil

        processes = psutil.process_iter(["open_files"], ad_value=())
        opened = (file for process in processes for file in process.info["open_files"])
        target = str(path.resolve())
        return any(file.path == target and file.mode != "r" for file in opened)
    return False
