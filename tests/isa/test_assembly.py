import pytest

from rooflab.frontends.triton.sources import Sources
from rooflab.isa.assembly import read_assembly, read_ptx
from rooflab.isa.places import Place, innermost

ASSEMBLY = """
\t.amdgcn_target "amdgcn-amd-amdhsa--gfx942"
kernel:
\t.file\t1 "/old" "k.py"
\t.file\t2 "/lib/triton/language" "standard.py"
\t.loc\t1 7 0 prologue_end
\ts_mov_b32 s0, 0
.LBB0_1:
\t.loc\t2 260 5 ; standard.py:260:5 @[ standard.py:290:3 @[ k.py:9:11 ] ]
\tv_add_f32_e32 v0, v0, v1 ; a comment
\ts_cbranch_scc1 .LBB0_1
; %bb.2:
\t;;#ASMSTART
.long 0xbf800000
\t;;#ASMEND
\ts_endpgm
table:
\t.short\t-2
\t.zero\t1
\t.asciz\t"a\\n"
\t.amdhsa_kernel kernel
\t\t.amdhsa_next_free_vgpr 2
\t.amdgpu_metadata
amdhsa.kernels:
  - .agpr_count:     0
    .symbol:         kernel.kd
    .args:
      - .offset:         8
        .size:           4
        .value_kind:     by_value
    .vgpr_count:     2
"""
KERNEL = read_assembly(ASSEMBLY, Sources("/new/mine.py", "/old/k.py").innermost, Place("/new/mine.py", 1))["kernel"]


def test_instructions_get_the_users_line_and_their_loop_depth():
    assert [(each.text, each.place.line, each.loop_depth) for each in KERNEL.instructions] == [
        ("s_mov_b32 s0, 0", 7, 0),
        ("v_add_f32_e32 v0, v0, v1", 9, 1),
        ("s_cbranch_scc1 .LBB0_1", 9, 1),
        (".long 0xbf800000", 9, 0),
        ("s_endpgm", 9, 0),
    ]
    assert {each.place.file for each in KERNEL.instructions} == {"/new/mine.py"}


def test_branches_make_the_blocks():
    assert [KERNEL.successors(index) for index in (0, 2, 4)] == [(1,), (1, 3), ()]
    assert list(KERNEL.flow.blocks.values()) == [range(1), range(1, 3), range(3, 5)]


def parsed(*lines):
    text = "".join(f"{line}\n" if line.endswith(":") else f"\t{line}\n" for line in lines)
    if lines[-1] == "ret;":
        return read_ptx(text, "sm_90", "", innermost, Place("k.py", 1))
    return read_assembly(f"k:\n{text}\t.amdhsa_kernel k\n")["k"]


# As the compiler lays a loop out: its end comes before its header, and its exit before both.
NESTED = parsed(
    "s_branch outer",  # 0
    "done:", "s_endpgm",  # 1
    "next:", "s_cbranch_scc0 done",  # 2
    "outer:", "s_nop 0", "s_cbranch_scc1 joined",  # 3, 4
    "inner:", "s_nop 0", "s_cbranch_vccnz inner",  # 5, 6
    "joined:", "s_branch next",  # 7
)  # fmt: skip


def test_loops_come_from_the_branches_wherever_their_blocks_lie():
    assert [each.loop_depth for each in NESTED.instructions] == [0, 0, 1, 1, 1, 2, 2, 1]
    outer, inner = NESTED.flow.loops_around(6)
    assert (outer.header, outer.exits, inner.header, inner.exits) == (3, {1}, 5, {7})
    assert [NESTED.flow.last_branch(each) for each in (outer, inner)] == [2, 6]
    assert NESTED.flow.order == [0, 4, 6, 5, 7, 2, 3, 1]


def test_paths_rejoin_at_the_post_dominator():
    assert [NESTED.flow.post_dominator(index) for index in (4, 6, 2, 1)] == [7, 7, 1, None]
    assert NESTED.flow.reachable([5], 2) == {5, 6, 7}
    two_ends = parsed("s_cbranch_scc1 other", "s_endpgm", "other:", "s_endpgm")
    endless = parsed("s_nop 0", "again:", "s_branch again")
    assert two_ends.flow.post_dominator(0) is endless.flow.post_dominator(0) is None


def test_a_cycle_with_two_entries_is_one_loop():
    kernel = parsed("s_cbranch_scc1 b", "a:", "s_nop 0", "b:", "s_cbranch_scc1 a", "s_endpgm")
    assert [each.loop_depth for each in kernel.instructions] == [0, 1, 1, 0]


def test_ptx_has_its_loops_too():
    kernel = parsed("mov.b32 %r1, 0;", "$L__BB0_1:", "add.s32 %r1, %r1, 1;", "@%p1 bra $L__BB0_1;", "ret;")
    assert [each.loop_depth for each in kernel.instructions] == [0, 1, 1, 0]


def test_the_descriptor_the_arguments_and_constant_data_are_read():
    assert (KERNEL.name, KERNEL.arch, KERNEL.descriptor) == ("kernel", "gfx942", {"next_free_vgpr": 2})
    assert KERNEL.metadata == {"agpr_count": 0, "vgpr_count": 2} and KERNEL.parameters == ((8, 4, "by_value", ""),)
    assert b"\xfe\xff\0a\n\0" in KERNEL.image


def test_an_array_on_the_stack_is_not_a_spill():
    def spills(resources):
        kernel = read_ptx(".local .align 4 .b8 __local_depot0[28];", "sm_90", resources, innermost, Place("k.py", 1))
        return kernel.metadata.get("vgpr_spill_count")

    assert (spills("REG:40 STACK:32"), spills("REG:255 STACK:72"), spills("")) == (0, 10, None)


@pytest.mark.parametrize(
    ("arch", "stack_bytes", "is_scratch"), [("gfx90a", 8, True), ("gfx90a", 0, False), ("gfx942", 8, False)]
)
def test_a_buffer_load_is_a_spill_only_where_scratch_is_a_buffer(arch, stack_bytes, is_scratch):
    text = f'\t.amdgcn_target "{arch}"\nk:\n\tbuffer_load_dword v1, off, s[0:3], 0\n\ts_endpgm\n\t.amdhsa_kernel k\n'
    text += f"\t.amdhsa_private_segment_fixed_size {stack_bytes}\n"
    text += "\t.amdhsa_user_sgpr_private_segment_buffer 1\n" * (arch == "gfx90a")
    assert read_assembly(text)["k"].instructions[0].decoded.is_scratch == is_scratch
