"""The errors that users see. Anything else that escapes is a bug in idxc."""

from functools import cache


class IdxcError(Exception):
    """The base of every error that idxc raises on purpose."""


class InvalidModuleError(IdxcError):
    """A module does not parse or verify."""


class UnsupportedError(IdxcError):
    """A valid program asks for something that idxc cannot do."""


class ArgumentError(IdxcError, ValueError):
    """A call has the wrong arguments: their count, shape, dtype or device."""


class RejectedByTorchError(ArgumentError, RuntimeError):
    """Operands or options that eager torch refuses too."""


class IndexRangeError(IdxcError, IndexError, RuntimeError):
    """An index lies outside the axis that it selects from. Eager torch raises either type."""

    # Starts the origin, which is then the whole message, of an index check that tests a value.
    VALUE_PREFIX = "a value is out of range in "

    @classmethod
    def of(cls, origin: str, value: int, bound: int) -> "IndexRangeError":
        if origin.startswith(cls.VALUE_PREFIX):
            return cls(origin)
        return cls(f"{origin}: index {value} is out of range for an axis of size {bound}")


class DivisionByZeroError(IdxcError, RuntimeError):
    """An integer was divided by zero, on the CPU."""

    # Starts the message, and the origin of the index check that a kernel tests a divisor with.
    PREFIX = "ZeroDivisionError in "


class SingularMatrixError(IdxcError, RuntimeError):
    """A matrix has no inverse. What is raised is also torch's `LinAlgError`."""

    PREFIX = "a matrix is singular in "

    @staticmethod
    @cache
    def as_torchs() -> "type[SingularMatrixError]":
        import torch

        return type("LinAlgError", (SingularMatrixError, torch.linalg.LinAlgError), {})


class AssumptionError(ArgumentError):
    """The data would take an imported model along another path than its example did."""

    PREFIX = "the model was imported for other data: "


# A check whose origin starts so tests a value, and the origin is its whole message.
VALUE_CHECKS = (
    IndexRangeError.VALUE_PREFIX,
    DivisionByZeroError.PREFIX,
    SingularMatrixError.PREFIX,
    AssumptionError.PREFIX,
)


def failed_check(origin: str, value: int, bound: int) -> IdxcError:
    """The error for a check in a kernel."""
    if origin.startswith(DivisionByZeroError.PREFIX):
        return DivisionByZeroError(origin)
    if origin.startswith(SingularMatrixError.PREFIX):
        return SingularMatrixError.as_torchs()(origin)
    if origin.startswith(AssumptionError.PREFIX):
        return AssumptionError(origin)
    return IndexRangeError.of(origin, value, bound)


def bad_size(origin: str, count: int, known: int) -> ArgumentError:
    """The error for a size from data. `known` is the value that its name had, or -1."""
    wanted = "at least 0" if known < 0 else known
    return ArgumentError(f"{origin}: the data gives the size {count}, which must be {wanted}")


class ToolchainError(IdxcError):
    """A compiler, library or driver is missing or has failed."""


class ArtifactError(IdxcError):
    """A compiled folder is damaged, too new, or meant for another target."""
