"""From a compilation to a Launch: its figures, and the rules about the kernel as a whole."""

import functools
import hashlib
import linecache
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from rooflab.errors import RooflabError
from rooflab.hardware.occupancy import MAX_THREADS, Occupancy, occupancy
from rooflab.hardware.target import TESTED_TRITON, Target
from rooflab.isa import ir, line_rules, machine_code
from rooflab.isa.launch import Compiled, Finding, Launch
from rooflab.isa.places import Place, Sources
from rooflab.isa.program import Program

NARROW_BITS = 32
# An instruction can name no more vector registers than this, on any GPU.
_ADDRESSABLE_VGPRS = 256
_LIMITERS = {"vgprs": "vector registers", "sgprs": "scalar registers", "lds": "LDS", "workgroup": "num_warps"}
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

# One compilation is often launched on many sizes.
_parse_program = functools.lru_cache(maxsize=32)(Program.parse)
_parse_ir = functools.lru_cache(maxsize=64)(ir.parse)


def _compiler_fault_fix(launch: Launch, error: str) -> str | None:
    """For a failure in one of the compiler's passes, where the source line may have nothing wrong with it."""
    failing = re.search(r"in the pass (\w+)", error)
    if not failing and not re.search(r"compiler crashed|PassManager::run failed", error):
        return None
    name, stages = failing[1] if failing else "", launch.config.get("num_stages")
    fixes = (fix for pattern, fix in _PASS_FIXES.items() if re.search(pattern, name))
    fix = next(fixes, "try other tile sizes, num_warps or num_stages")
    if re.search(_PIPELINER, name):
        # The launch's option is not the only one: a loop may ask for stages of its own.
        fewer = f"lower num_stages from {stages}" if stages and stages > 1 else "lower num_stages, in tl.range too"
        fix = f"the software pipeliner failed: {fewer} (1 turns it off)"
    other = "another Triton version" if launch.triton.startswith(TESTED_TRITON[-1]) else "a newer Triton"
    return f"{fix}; or use {other} than {launch.triton}, and report the failure to Triton if it remains"


def _compile_error(launch: Launch, error: str) -> Finding:
    fixes = (fix for pattern, fix in _COMPILE_FIXES.items() if re.search(pattern, error))
    fix = next(fixes, None) or _compiler_fault_fix(launch, error) or "change this line as the compiler's message says"
    return launch.finding("compile-error", None, error, f"the kernel cannot run on {launch.arch}", fix)


def _limits(launch: Launch, warps: int, is_pipelined: bool) -> Iterator[Finding]:
    arch, threads = launch.architecture, warps * launch.architecture.wave_size
    fails = "it compiles, but the launch fails with OutOfResources"
    if launch.autotuned:
        fails = "the autotuner compiles this configuration and then skips it; launched alone, it fails"
    if (used := launch.lds_bytes or 0) > arch.lds_bytes:
        stages = launch.config.get("num_stages", 1)
        fewer = f"lower num_stages from {stages}, or " if stages > 1 and is_pipelined else ""
        message = f"needs {used:,} bytes of LDS (shared memory), and {arch} gives a workgroup {arch.lds_bytes:,}"
        yield launch.finding("lds-overflow", None, message, fails, f"{fewer}halve a tile's side")
    if threads > MAX_THREADS:
        message = f"num_warps={warps} of {arch.wave_size} lanes is {threads} threads, past {MAX_THREADS}"
        fix = f"use num_warps={MAX_THREADS // arch.wave_size} or fewer"
        yield launch.finding("too-many-threads", None, message, fails, fix)
    for axis, (programs, most) in enumerate(zip(launch.grid or (), arch.max_grid(threads), strict=False)):
        if programs > most:
            of = f" of {threads} threads" if arch.is_amd and not axis else ""
            message = f"axis {axis} of the grid has {programs:,} programs{of}, and {arch} takes {most:,}"
            fix = f"give each program {math.ceil(programs / most)} times the work or more, or "
            fix += "put this axis first" if axis else "spread the programs over a second axis"
            yield launch.finding("grid-too-large", None, message, "it compiles, but the launch is refused", fix)


def _more_warps_help(launch: Launch, warps: int) -> bool:
    """Whether twice the warps may be launched, and have more registers between them. They share four SIMDs."""
    arch = launch.architecture
    if 2 * warps * arch.wave_size > MAX_THREADS:
        return False
    is_capped = launch.config.get("waves_per_eu") or launch.config.get("maxnreg")
    return bool(is_capped) or not arch.resources or warps * _ADDRESSABLE_VGPRS < 4 * arch.resources.registers


def _spills(launch: Launch, warps: int) -> Iterator[Finding]:
    if launch.spills:
        moves = [each for each in launch.instructions if machine_code.is_scratch(each)]
        hot = Counter(each.place for each in moves if each.loop_depth)
        busiest = (hot or Counter(each.place for each in moves)).most_common(1)
        where = f", moved by {len(moves)} instructions, {hot.total()} of them in loops" if moves else ""
        fixes = ["shrink the tiles, with a loop or another grid axis for the rest"]
        fixes += [f"share them among more warps (num_warps={2 * warps})"] * _more_warps_help(launch, warps)
        fixes += [f"drop {name}" for name in ("waves_per_eu", "maxnreg") if launch.config.get(name)]
        yield launch.finding(
            "spills",
            busiest[0][0] if busiest else None,
            f"{launch.spills} registers spill to memory, beyond the {launch.vgprs} in use",
            f"{launch.scratch_bytes:,} bytes a lane in scratch memory{where}",
            "; or ".join(fixes),
        )


def weigh_loads(launch: Launch, loaded: Mapping[int, float] | None = None) -> Launch:
    """`launch` with its bulk load width, and `narrow-loads` if that is narrow.

    `loaded` has the bytes that a run counted for each instruction. Without it the innermost loop's loads are the bulk.
    """
    deepest = max((launch.instructions[load.at].loop_depth for load in launch.loads), default=0)
    weights = {
        load: load.bits * (launch.instructions[load.at].loop_depth == deepest)
        if loaded is None
        else loaded.get(load.at, 0)
        for load in launch.loads
    }
    total = sum(weights.values())
    if not total:
        return launch
    widths = {load.width for load in weights}
    bulk = max(width for width in widths if 2 * sum(w for load, w in weights.items() if load.width >= width) > total)
    launch = replace(launch.without(["narrow-loads"]), load_bits=bulk)
    if bulk > NARROW_BITS:
        return launch
    narrow: dict[tuple[Place, int, str], float] = defaultdict(float)
    for load, weight in weights.items():
        narrow[load.place, load.width, load.fix] += weight * (load.width <= bulk)
    place, width, fix = max(narrow, key=narrow.__getitem__)
    message = f"about {sum(narrow.values()) / total:.0%} of the bytes are loaded {bulk} bits a lane or fewer"
    cost = f"{128 // width}x the load instructions of 128-bit loads"
    return launch.with_findings([launch.finding("narrow-loads", place, message, cost, fix)])


def residency(launch: Launch, warps: int, padded: bool = True) -> Occupancy | None:
    """The launch's occupancy, with the registers by which `waves_per_eu` has `padded` it or without them."""
    if not launch.architecture.resources or launch.vgprs is None:
        return None
    vgprs = max(launch.vgprs, launch.program.descriptor.get("next_free_vgpr", 0) * padded)
    use = {"vgprs": vgprs, "sgprs": launch.sgprs or 0, "lds_bytes": launch.lds_bytes or 0}
    return occupancy(launch.architecture, **use, num_warps=warps, triton=launch.triton)


def _occupancy(launch: Launch, warps: int) -> Launch:
    resident, unpadded = residency(launch, warps), residency(launch, warps, padded=False)
    if resident is None or unpadded is None:
        return launch
    launch = replace(launch, waves_per_simd=resident.waves_per_simd, limiter=resident.limiter)
    if not 0 < resident.waves_per_simd < resident.max_waves_per_simd:
        return launch
    capped = resident.limiter == "vgprs" and resident.waves_per_simd < unpadded.waves_per_simd
    limiter = f"waves_per_eu={launch.config.get('waves_per_eu')}" if capped else _LIMITERS[resident.limiter]
    message = f"{resident.waves_per_simd} of {resident.max_waves_per_simd} waves a SIMD, limited by {limiter}"
    cost = "fewer waves hide less memory latency; large matrix tiles are often worth that"
    fix = "raise waves_per_eu, or leave it out" if capped else resident.next_step
    return launch.with_findings([launch.finding("occupancy", None, message, cost, fix)])


def _small_grid(launch: Launch, target: Target) -> Iterator[Finding]:
    grid, units = math.prod(launch.grid or (0,)), target.multiprocessors
    if 0 < grid < units:
        unit = "SMs" if not target.is_amd else "CUs" if units == target.compute_units else "pairs of CUs"
        yield launch.finding(
            "small-grid",
            None,
            f"a grid of {grid} for {units} {unit}",
            f"at least {100 * (units - grid) // units}% of the GPU is idle during this launch",
            "use smaller tiles, split the reduction among programs, or batch more work into the launch",
        )


def _figures(launch: Launch, compiled: Compiled, sources: Sources, cubin_resources: str) -> Launch:
    assembly = compiled.stages.get("amdgcn") or compiled.stages.get("ptx")
    if not assembly:
        raise RooflabError("Triton kept no assembly to read; unset TRITON_STORE_BINARY_ONLY and clear its cache")
    program = _parse_program(assembly, sources, Place(compiled.file, compiled.line))
    instructions, registers = program.instructions, machine_code.registers(program, cubin_resources)
    counts = dict(Counter(instruction.name for instruction in instructions).most_common())
    matrix = {name: count for name, count in counts.items() if machine_code.is_matrix(name)}
    # Names and line numbers are left out, so that a kernel which was only moved or renamed keeps its hash.
    code = "\n".join(instruction.text for instruction in instructions).replace(f"{compiled.kernel}_param", "param")
    code += repr((launch.arch, compiled.warps, compiled.lds_bytes, registers))
    return replace(
        launch,
        matrix_instructions=matrix,
        full_rate=all(machine_code.is_full_rate(name, launch.architecture) for name in matrix) if matrix else None,
        vgprs=registers.vgprs,
        agprs=registers.agprs,
        sgprs=registers.sgprs,
        spills=registers.spills,
        scratch_bytes=registers.scratch_bytes,
        lds_bytes=compiled.lds_bytes,
        load_widths=dict(sorted(Counter(filter(None, map(machine_code.load_width, instructions))).items())),
        code_hash=hashlib.sha256(code.encode()).hexdigest()[:16],
        instruction_counts=counts,
        program=program,
        source_lines={place: linecache.getline(*place).strip() for place in {each.place for each in instructions}},
        assembly=assembly,
    )


def read_launch(compiled: Compiled, gpu: str, target: Target, triton: str, cubin_resources: str = "") -> Launch:
    """The figures and findings of one launch. `cubin_resources` is what cuobjdump reports, on NVIDIA."""
    launch = Launch(
        compiled.kernel, gpu, target.arch, compiled.file, compiled.line, compiled.config, compiled.grid, triton,
        compiled.autotuned, compiled.error, arguments=compiled.arguments,
    )  # fmt: skip
    if compiled.error is not None:
        return launch.with_findings([_compile_error(launch, compiled.error)])
    # Gluon starts at TTGIR.
    ttgir = compiled.stages.get("ttgir", "")
    ttir = compiled.stages.get("ttir", ttgir)
    sources, warps = Sources.of(compiled.file, ttir), compiled.warps or 1
    launch = _figures(launch, compiled, sources, cubin_resources)
    if launch.architecture.family == "unknown":
        return launch  # A real GPU that the tables lack: its code can be read, but not judged.
    operations = _parse_ir(ttir, sources)
    lowered = _parse_ir(ttgir, sources) if ir.named(operations, "tt.dot", "tt.dot_scaled") else []
    is_pipelined = any(each.in_loop for each in ir.named(operations, "tt.load", "tt.descriptor_load"))
    launch = replace(launch, loads=tuple(line_rules.tile_loads(launch, operations, warps, compiled.unaligned)))
    return _occupancy(weigh_loads(launch), warps).with_findings(
        [
            *_limits(launch, warps, is_pipelined),
            *_spills(launch, warps),
            *_small_grid(launch, target),
            *line_rules.dots(launch, operations, lowered),
            *line_rules.fp8_ranges(launch, operations),
            *line_rules.atomics(launch, operations),
        ]
    )
