"""Temporary changes to torch's compiler."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock


class Patches(contextlib.ExitStack):
    """Everything is put back when the stack closes. A name that this version of torch lacks raises AttributeError."""

    def set(self, owner: object, name: str, value: object, create: bool = False) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=create))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` takes the place of a function or method, and gets torch's own as its first argument."""
        current = getattr(owner, name)
        original = getattr(current, "_torchs_own", current)  # One stand-in GPU may be installed within another.

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        wrapped._torchs_own = original  # type: ignore[attr-defined]
        self.set(owner, name, wrapped)


def nothing(*args: object, **kwargs: object) -> None:
    return None
