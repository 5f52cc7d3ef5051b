"""The errors that users can cause, with the command line's exit codes."""

import errno
import re

BUG, _INTERRUPTED = 70, 130
_WRONG_PATH = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
# An object store answers EINVAL to a name or an option that it does not accept.
_WRONG_PATH_NUMBERS = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_SECRETS = re.compile(
    r"""
    (?<=://) [^/\s:@]* : (?!\d+/) \S* @        # a password, which may hold a slash, and not a port
    | (?<=s3://) [^/\s:@]* : \S* @
    | (?<=://) [^/\s]* @
    | (?<=[^\s?]) \? [^\s=?]+ = (?: \S* [^\s.,:;'")\]] )?  # a query, without the sentence's punctuation
    """,
    re.VERBOSE,
)


def redact(text: str) -> str:
    """Without the passwords and signatures of its URLs, which libraries quote whole."""
    return _SECRETS.sub("", text)


class DmapError(Exception):
    """Base of every error that comes from the data, the settings or the surroundings."""

    exit_code = 65

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class InputError(DmapError, ValueError):
    """The data cannot be used as it is."""


class SettingsError(DmapError, ValueError):
    """An argument is invalid, or contradicts another."""

    exit_code = 2


class BandwidthError(InputError):
    """ε does not suit the data."""

    def __init__(self, message: str, suggested: float | None = None) -> None:
        super().__init__(message)
        self.suggested = suggested
        """An ε to try instead."""


class ResourceError(DmapError):
    """The job does not fit its memory budget, or the memory that there is."""


class ConvergenceError(DmapError):
    """A solver or an audit did not reach ``tol``. Nothing was published."""

    exit_code = 3


class TransientError(DmapError):
    """The surroundings failed, and the same job may succeed later."""

    exit_code = 75


class BusyError(TransientError):
    """Another run is working on the same output."""


class WorkersChanged(TransientError):
    """Workers were lost or have joined. A fit goes on from its last checkpoint."""


class Stopped(KeyboardInterrupt):
    """SIGTERM arrived. Like Ctrl-C it passes through ``except Exception``, and a solver saves a checkpoint."""


def exit_code(error: BaseException) -> int:
    """What the command line returns for an error. 75 means that the same job may succeed later."""
    if isinstance(error, DmapError):
        return error.exit_code
    if isinstance(error, KeyboardInterrupt):
        return TransientError.exit_code if isinstance(error, Stopped) else _INTERRUPTED
    if isinstance(error, MemoryError):
        return ResourceError.exit_code
    if isinstance(error, OSError) and (isinstance(error, _WRONG_PATH) or error.errno in _WRONG_PATH_NUMBERS):
        return SettingsError.exit_code
    # botocore's failures to connect do not derive from OSError.
    unreachable = any(kind.__name__ in ("ConnectionError", "HTTPClientError") for kind in type(error).__mro__)
    if isinstance(error, OSError) or unreachable:
        return TransientError.exit_code
    return SettingsError.exit_code if type(error).__name__ == "NoCredentialsError" else BUG


def out_of_memory(error: MemoryError) -> ResourceError:
    return ResourceError(
        f"Ran out of memory{f' ({error})' if str(error) else ''}. Set memory_limit (--memory-limit) to what is free, "
        "so that the job plans for it, and give an output. Or use fewer threads (--max-workers), fewer modes, or "
        "smaller chunks of input, as dmapdist ingest writes."
    )


def describe(error: BaseException) -> dict[str, str | int]:
    """The summary of a job that failed."""
    if isinstance(error, MemoryError):
        error = out_of_memory(error)
    message = str(error) or ("Interrupted." if isinstance(error, KeyboardInterrupt) else repr(error))
    message = redact(message)
    return {"status": "failed", "exit_code": exit_code(error), "error_type": type(error).__name__, "error": message}
