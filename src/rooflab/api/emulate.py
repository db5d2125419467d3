"""`emulate`: run the machine code of a kernel, a script or a function on the CPU, as an AMD GPU would."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from rooflab.api.subject import examine
from rooflab.backends.base import Settings
from rooflab.dry.matrix_sums import MatrixSums
from rooflab.errors import unknown
from rooflab.explain.questions import Questions, element_named
from rooflab.files import PathLike
from rooflab.hardware import Gpu
from rooflab.report.inspection import Inspection


def emulate(
    subject: Callable[..., object] | PathLike | Sequence[PathLike] | None = None,
    /,
    *args: Any,
    gpu: str | Gpu | Sequence[str | Gpu] | None = None,
    module: str | None = None,
    size: Any = None,
    dtype: Any = None,
    kernel: str | Iterable[str] = (),
    all_configs: bool = True,
    no_limit: bool = False,
    matrix_sums: MatrixSums = "auto",
    who_wrote: str | Iterable[str] = (),
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    baseline: PathLike | None = None,
    timeout_s: float | None = None,
    cflags: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Inspection:
    """Run `subject`, with each Triton launch executed on the CPU from the code that Triton compiles for `gpu`.

    The arguments are those of `inspect`. A function's tensors count as on the GPU, and `report.result` is what it
    returned. With several GPUs each gets its own copy of the tensors, and `report.results` has a result for each id.
    Without `all_configs` an autotuner runs only its first configuration that fits. `no_limit` lets a launch run for
    any length of time. Matrix instructions add as the card does in small launches, unless `matrix_sums` is "exact" or
    "fast" for all. `who_wrote` names elements of kernels' parameters, such as "out[3, 17]", whose last store to report.
    """
    if matrix_sums not in get_args(MatrixSums):
        raise unknown("kind of matrix sums", str(matrix_sums), get_args(MatrixSums))
    asked = Questions(tuple(map(element_named, [who_wrote] if isinstance(who_wrote, str) else who_wrote)))
    settings = Settings(
        emulate=True, all_configs=all_configs, limited=not no_limit, matrix_sums=matrix_sums, questions=asked
    )
    return examine(
        settings, subject, args, kwargs, gpu, module, size, dtype, kernel, strict, ignore, baseline, timeout_s, cflags
    )
