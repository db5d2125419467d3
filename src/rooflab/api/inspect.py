"""`inspect`: the machine code of a kernel, a script or a function for any GPU, its time, and what to change in it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rooflab.api.subject import examine
from rooflab.backends.base import Settings
from rooflab.files import PathLike
from rooflab.hardware import Gpu
from rooflab.report.inspection import Inspection


def inspect(
    subject: Callable[..., object] | PathLike | Sequence[PathLike] | None = None,
    /,
    *args: Any,
    gpu: str | Gpu | Sequence[str | Gpu] | None = None,
    module: str | None = None,
    size: Any = None,
    dtype: Any = None,
    kernel: str | Iterable[str] = (),
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    baseline: PathLike | None = None,
    timeout_s: float | None = None,
    cflags: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Inspection:
    """Compile the Triton launches of `subject` for each `gpu`, which need not be here, dry-run them and judge them.

    `subject` is a function, which is called with `args` and `kwargs` (tensors may be on the CPU or on `meta`); the
    name of a built-in kernel or the path of a candidate file, at `size` and `dtype`; or the path of a script, which is
    executed with `args`, as is `module`. A HIP program is its source files or their text, which are compiled with
    `cflags`, or its executable. Of a code object, only the kernels are read. No values are computed.
    `report.assembly(n)` shows launch n by source line.
    """
    settings = Settings(advises=True)
    return examine(
        settings, subject, args, kwargs, gpu, module, size, dtype, kernel, strict, ignore, baseline, timeout_s, cflags
    )
