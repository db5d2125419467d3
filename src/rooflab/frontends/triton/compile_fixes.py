"""What to change when a kernel does not compile, by what the compiler said."""

import re

from rooflab.hardware.target import TESTED_TRITON

_COMPILE_FIXES = {
    r"triton\.language[\w.]*' has no attribute 'tanh'": "no backend has it there: add "
    "`from triton.language.extra import libdevice` and call `libdevice.tanh(x)` on fp32",
    r"Keyword argument (waves_per_eu|kpack|matrix_instr_nonkdim)": "only AMD has this option: pass it when "
    "`torch.version.hip` is set",
    r"Keyword argument|num_ctas": "this backend lacks the option: pass it only to the GPUs that have it",
    r"Canonicali[sz]ePointers|ConvertToBufferOps|canonicalize-pointers|convert-buffer-ops": "set "
    "AMDGCN_USE_BUFFER_OPS=0, or load in each branch instead of choosing between pointers; and report it to Triton",
    r"gdc_wait|gdc_launch|grid_dependency|griddepcontrol": "dependent launch is NVIDIA's alone: put the call under "
    "a constexpr that is false when `torch.version.hip` is set",
    r"input_precision": 'leave `input_precision` out or pass "ieee": on AMD only gfx942 has tf32',
    r"fp8|float8|conversion for this type": "use an fp8 type that the target has: FNUZ on gfx942, "
    "and OCP on gfx950, RDNA4 and NVIDIA",
    r"libdevice' has no attribute": "this backend's libdevice lacks the function: write it with `tl` operations",
    r"__nv_": "import libdevice from `triton.language.extra`, not from its `cuda` folder",
    r"assembl|LLD failed": "inline assembly is for one target: choose it with a constexpr, and give the "
    "others plain `tl` code",
}
# What keeps a pass away from the code that it fails on, by a part of the pass's name.
_PASS_FIXES = {
    r"Pingpong": "set TRITON_HIP_USE_BLOCK_PINGPONG=0",
    r"AsyncCopy|AsyncWait": "set TRITON_HIP_USE_ASYNC_COPY=0 on AMD, or use num_stages=1",
    r"InThreadTranspose": "set TRITON_HIP_USE_IN_THREAD_TRANSPOSE=0",
    r"WarpSpeciali[sz]|Partition": "leave `warp_specialize` out",
    r"LoopUnroll": "leave `loop_unroll_factor` out",
    r"FuseNestedLoops": "leave `flatten` out of tl.range",
    r"AccelerateMatmul|DotOperands": "try other tiles or operand types, without matrix_instr_nonkdim and kpack",
}
_PIPELINER = r"GPUPipeline|StreamPipeline|ScheduleLoops|AssignLatencies"


def _compiler_fault_fix(error: str, stages: int | None, triton: str) -> str | None:
    """For a failure in one of the compiler's passes, where the source line may have nothing wrong with it."""
    failing = re.search(r"in the pass (\w+)", error)
    if not failing and not re.search(r"compiler crashed|PassManager::run failed", error):
        return None
    name = failing[1] if failing else ""
    fixes = (fix for pattern, fix in _PASS_FIXES.items() if re.search(pattern, name))
    fix = next(fixes, "try other tile sizes, num_warps or num_stages")
    if re.search(_PIPELINER, name):
        # The launch's option is not the only one: a loop may ask for stages of its own.
        fewer = f"lower num_stages from {stages}" if stages and stages > 1 else "lower num_stages, in tl.range too"
        fix = f"the software pipeliner failed: {fewer} (1 turns it off)"
    other = "another Triton version" if triton.startswith(TESTED_TRITON[-1]) else "a newer Triton"
    return f"{fix}; or use {other} than {triton}, and report the failure to Triton if it remains"


def compile_fix(error: str, stages: int | None, triton: str) -> str:
    """`stages` is the launch's `num_stages`, and `triton` the version that failed."""
    fixes = (fix for pattern, fix in _COMPILE_FIXES.items() if re.search(pattern, error))
    return (
        next(fixes, None)
        or _compiler_fault_fix(error, stages, triton)
        or "change this line as the compiler's message says"
    )
