"""How the words of a HIP call become the arguments of the function that serves it, and HIP's error codes."""

import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NewType, TypeVar

# A parameter that is annotated `int` takes a whole word. The upper half of a word for one of these holds anything.
Int = NewType("Int", int)
Unsigned = NewType("Unsigned", int)
_Served = TypeVar("_Served", bound=Callable[..., Any])
_LOW = 2**32 - 1


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


class ErrorCode(enum.IntEnum):
    """The values of hipError_t that the stand-in returns."""

    InvalidValue = 1
    OutOfMemory = 2
    InvalidConfiguration = 9
    InvalidPitchValue = 12
    InvalidSymbol = 13
    InvalidMemcpyDirection = 21
    InvalidDeviceFunction = 98
    InvalidDevice = 101
    InvalidImage = 200
    NoBinaryForGpu = 209
    UnsupportedLimit = 215
    FileNotFound = 301
    InvalidHandle = 400
    IllegalState = 401
    NotFound = 500
    NotReady = 600
    ContextIsDestroyed = 709
    HostMemoryAlreadyRegistered = 712
    HostMemoryNotRegistered = 713
    LaunchFailure = 719
    CooperativeLaunchTooLarge = 720
    NotSupported = 801
    StreamCaptureUnsupported = 900
    StreamCaptureInvalidated = 901
    StreamCaptureUnjoined = 904


class HipError(Exception):
    def __init__(self, code: ErrorCode) -> None:
        super().__init__(f"hipError{code.name}")
        self.code = code


class Lacking(Exception):
    """The program asked for something that a card does, and the stand-in does not. The argument names it."""


def require(condition: object, code: ErrorCode = ErrorCode.InvalidValue) -> None:
    if not condition:
        raise HipError(code)


CALLS: dict[str, Callable[[Any, Sequence[int]], Any]] = {}
"""By a call's name. Each takes the Runtime and the words, and gives the value to return, or None for success."""


def _decoded(kind: Any, words: Iterator[int]) -> Any:
    word = next(words)
    if kind is Dim3:
        return Dim3(word & _LOW, word >> 32, next(words) & _LOW)
    return (word + 2**31 & _LOW) - 2**31 if kind is Int else word & _LOW if kind is Unsigned else word


def serves(*names: str, **fixed: Any) -> Callable[[_Served], _Served]:
    """Registers a function for these calls. Its parameters after the Runtime are theirs, but for those `fixed` here."""

    def register(function: _Served) -> _Served:
        parameters = [
            each for each in list(inspect.signature(function).parameters.values())[1:] if each.name not in fixed
        ]

        def call(runtime: Any, words: Sequence[int]) -> Any:
            remaining = iter(words)
            return function(
                runtime, **{each.name: _decoded(each.annotation, remaining) for each in parameters}, **fixed
            )

        CALLS.update(dict.fromkeys(names, call))
        return function

    return register
