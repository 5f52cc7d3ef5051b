"""The errors that users can cause, with the command line's exit codes."""


class DmapError(Exception):
    """Base of every error that comes from the data, the settings or the surroundings."""

    exit_code = 65


class InputError(DmapError, ValueError):
    """The data cannot be used as it is."""


class SettingsError(DmapError, ValueError):
    """An argument is invalid, or contradicts another."""

    exit_code = 2


class BandwidthError(InputError):
    """ε does not suit the data."""


class ResourceError(DmapError):
    """The job does not fit its memory budget."""


class ConvergenceError(DmapError):
    """A solver or an audit did not reach ``tol``. Nothing was published."""

    exit_code = 3


class TransientError(DmapError):
    """The surroundings failed, and the same job may succeed later."""

    exit_code = 75
