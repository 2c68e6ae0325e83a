"""um's exceptions. Each is also the built-in exception that Python code would expect."""


class Error(Exception):
    """The base of every exception that um defines."""


class InvalidInputError(Error, ValueError):
    """An argument, a setting or the content of a file is not acceptable."""


class ConflictError(Error, RuntimeError):
    """The range is under an open lease or view that excludes this use."""


class ReadOnlyError(Error, ValueError):
    """The array is backed by a file, and cannot be written."""


class OutOfMemoryError(Error, MemoryError):
    """The budget, the card or a limit on host memory cannot hold what was asked for."""


class UnavailableError(Error, RuntimeError):
    """The back end cannot start on this machine."""


class UnsupportedError(Error, RuntimeError):
    """The operation cannot be done safely, or not on this back end."""


class DeviceError(Error, RuntimeError):
    """A driver call failed, or the device's context is gone."""


class FileError(Error, OSError):
    """A file could not be read or written, or changed while it backed an array."""


class PolicyError(Error, RuntimeError):
    """A policy gave a wrong answer."""


_BY_KIND: dict[str, type[Error]] = {
    "InvalidInput": InvalidInputError,
    "OutOfBounds": InvalidInputError,
    "Conflict": ConflictError,
    "ReadOnly": ReadOnlyError,
    "OutOfDeviceMemory": OutOfMemoryError,
    "OutOfHostMemory": OutOfMemoryError,
    "Unavailable": UnavailableError,
    "Unsupported": UnsupportedError,
    "Driver": DeviceError,
    "DeviceLost": DeviceError,
    "Io": FileError,
    "Policy": PolicyError,
}


def of_kind(kind: str, message: str) -> Error:
    """The exception for an error of the Rust library."""
    if kind == "Conflict":
        message += " (an array or tensor made from one keeps it open until it is deleted)"
    return _BY_KIND.get(kind, Error)(message)
