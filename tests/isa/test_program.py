import pytest

from rooflab.isa.places import Place, Sources
from rooflab.isa.program import Program, split_operands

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
  - .agpr_count:     0
    .args:
      - .offset:         8
        .size:           4
        .value_kind:     by_value
    .vgpr_count:     2
"""
PROGRAM = Program.parse(ASSEMBLY, Sources("/new/mine.py", "/old/k.py"), Place("/new/mine.py", 1))


def test_instructions_get_the_users_line_and_their_loop_depth():
    assert [(each.text, each.place.line, each.loop_depth) for each in PROGRAM.instructions] == [
        ("s_mov_b32 s0, 0", 7, 0),
        ("v_add_f32_e32 v0, v0, v1", 9, 1),
        ("s_cbranch_scc1 .LBB0_1", 9, 1),
        (".long 0xbf800000", 9, 0),
        ("s_endpgm", 9, 0),
    ]
    assert {each.place.file for each in PROGRAM.instructions} == {"/new/mine.py"}


def test_branches_make_the_blocks():
    assert [PROGRAM.successors(index) for index in (0, 2, 4)] == [(1,), (1, 3), ()]
    assert list(PROGRAM.flow.blocks.values()) == [range(1), range(1, 3), range(3, 5)]


def parsed(*lines):
    text = "".join(f"{line}\n" if line.endswith(":") else f"\t{line}\n" for line in lines)
    return Program.parse(text, Sources("k.py", "k.py"), Place("k.py", 1))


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
    program = parsed("s_cbranch_scc1 b", "a:", "s_nop 0", "b:", "s_cbranch_scc1 a", "s_endpgm")
    assert [each.loop_depth for each in program.instructions] == [0, 1, 1, 0]


def test_ptx_has_its_loops_too():
    program = parsed("mov.b32 %r1, 0;", "$L__BB0_1:", "add.s32 %r1, %r1, 1;", "@%p1 bra $L__BB0_1;", "ret;")
    assert [each.loop_depth for each in program.instructions] == [0, 1, 1, 0]


def test_the_descriptor_the_arguments_and_constant_data_are_read():
    assert (PROGRAM.name, PROGRAM.arch, PROGRAM.descriptor) == ("kernel", "gfx942", {"next_free_vgpr": 2})
    assert PROGRAM.metadata == {"agpr_count": 0, "vgpr_count": 2} and PROGRAM.parameters == ((8, 4, "by_value"),)
    assert PROGRAM.data == {"table": b"\xfe\xff\0a\n\0"}


@pytest.mark.parametrize(
    ("text", "operands", "modifiers"),
    [
        (
            "buffer_load_dword v1, v2, s[0:3], 0 offen offset:4",
            ("v1", "v2", "s[0:3]", "0"),
            {"offen": "", "offset": "4"},
        ),
        ("v_mov_b32_dpp v0, -|v1| quad_perm:[1,0,3,2]", ("v0", "-|v1|"), {"quad_perm": "[1,0,3,2]"}),
        ("s_getreg_b32 s0, hwreg(HW_REG_MODE, 0, 4)", ("s0", "hwreg(HW_REG_MODE, 0, 4)"), {}),
        ("s_endpgm", (), {}),
    ],
)
def test_operands_and_modifiers(text, operands, modifiers):
    assert split_operands(text) == (operands, modifiers)
