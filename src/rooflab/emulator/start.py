"""What the runtime and the dispatcher set up before a wave's first instruction."""

import struct
from collections.abc import Sequence

import numpy as np

from rooflab.emulator.dispatch import Dispatch
from rooflab.emulator.memory import ARGUMENTS, HOSTCALL
from rooflab.emulator.registers import ALL_BITS, EXEC, MODE, TTMP, VGPR, WaveRegisters, collapse, uniform
from rooflab.isa.kernel import Kernel

# The last word of the descriptor through which gfx90a reaches scratch.
SCRATCH_DESCRIPTOR = 0x5C7A7C40
# The dispatch packet and the queue lie before the arguments.
PACKET_BYTES = 512


def argument_bytes(kernel: Kernel, dispatch: Dispatch) -> np.ndarray:
    """The dispatch packet, then the kernel's arguments, hidden ones included."""
    sizes = [min(ALL_BITS, count * size) for count, size in zip(dispatch.grid, dispatch.block, strict=True)]
    lds_bytes = kernel.static_lds_bytes + dispatch.lds_bytes
    packet = struct.pack("<4x3H2x3I4xI", *dispatch.block, *sizes, lds_bytes).ljust(PACKET_BYTES, b"\0")
    declared = max((each.offset + each.size for each in kernel.parameters), default=0)
    data = bytearray(packet + dispatch.arguments.ljust(declared, b"\0") + bytes(128))
    hidden = {
        "grid_dims": 3,
        "dynamic_lds_size": dispatch.lds_bytes,
        "hostcall_buffer": HOSTCALL,
        "queue_ptr": ARGUMENTS,
        **dispatch.hidden,
    }
    for axis, count, size in zip("xyz", dispatch.grid, dispatch.block, strict=True):
        hidden |= {f"block_count_{axis}": count, f"group_size_{axis}": size}
    for offset, size, kind, _ in kernel.parameters:
        if kind.startswith("hidden_"):
            value = hidden.get(kind.removeprefix("hidden_"), 0).to_bytes(8, "little")
            data[PACKET_BYTES + offset : PACKET_BYTES + offset + size] = value[:size].ljust(size, b"\0")
    return np.frombuffer(data, np.uint8)


def loaded_image(image: bytes, relocations: Sequence[int], address: int) -> np.ndarray:
    """A code object's image as it lies at this address, with the pointers in it relocated."""
    data = bytearray(image)
    for offset in relocations:
        struct.pack_into("<Q", data, offset, address + struct.unpack_from("<Q", data, offset)[0])
    return np.frombuffer(data, np.uint8)


def preloaded_arguments(kernel: Kernel) -> dict[int, int]:
    """The SGPRs that hold arguments when a wave starts, each with its offset. They are the last of the user SGPRs."""
    settings = kernel.descriptor
    count, first = (settings.get(f"user_sgpr_kernarg_preload_{name}", 0) for name in ("length", "offset"))
    return {settings["user_sgpr_count"] - count + n: 4 * (first + n) for n in range(count)}


def set_registers(
    waves: WaveRegisters, kernel: Kernel, dispatch: Dispatch, arguments: np.ndarray, ids: list[np.ndarray]
) -> None:
    """`ids` has the workgroups' positions along each axis of the grid."""
    settings = kernel.descriptor

    def pair(address: int) -> list[int]:
        return [address & ALL_BITS, address >> 32]

    first = PACKET_BYTES + 4 * settings.get("user_sgpr_kernarg_preload_offset", 0)
    preloaded = arguments[first : first + 4 * settings.get("user_sgpr_kernarg_preload_length", 0)]
    offered = {
        "private_segment_buffer": [0, 0, ALL_BITS, SCRATCH_DESCRIPTOR], "dispatch_ptr": pair(ARGUMENTS),
        "queue_ptr": pair(ARGUMENTS), "kernarg_segment_ptr": pair(ARGUMENTS + PACKET_BYTES), "dispatch_id": [0, 0],
        "flat_scratch_init": [0, 0], "private_segment_size": [0],
        "kernarg_preload_length": preloaded.view("u4").tolist(),
    }  # fmt: skip
    user = [word for name, words in offered.items() if settings.get(f"user_sgpr_{name}") for word in words]
    file = waves.registers
    file.update(enumerate(map(uniform, user)))
    x, y, z = (collapse(each.astype(np.uint32)[:, None, None]) for each in ids)
    wave = waves.waves.astype(np.uint32)[None, :, None]
    if kernel.architecture.generation == 12:
        file.update({TTMP + 9: x, TTMP + 7: y & 0xFFFF | z << 16, TTMP + 8: wave << 25})
    else:
        enabled = [
            each for axis, each in zip("xyz", (x, y, z), strict=True) if settings[f"system_sgpr_workgroup_id_{axis}"]
        ]
        file.update(enumerate(enabled, settings.get("user_sgpr_count", len(user))))
    thread: np.ndarray = wave * waves.lanes + np.arange(waves.lanes, dtype=np.uint32)
    width, height, _ = dispatch.block
    # The first VGPR has ten bits for the thread's position along each axis that the kernel asks for.
    positions = [thread % width, thread // width % height << 10, thread // (width * height) << 20]
    file[VGPR] = sum(positions[1 : 1 + settings.get("system_vgpr_workitem_id", 0)], positions[0])
    waves.set_mask(EXEC, thread < dispatch.threads)
    file[MODE] = uniform(settings["float_denorm_mode_32"] << 4 | 0xC0 | settings.get("fp16_overflow", 0) << 23)
