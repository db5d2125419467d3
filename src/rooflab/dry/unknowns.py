"""How unknown values spread: each instruction is wrapped, so that it marks the results that depend on them.

The key ~k of the register file holds the unknown bits of register k. In a lane mask, those are its unknown lanes.
"""

import re

import numpy as np

from rooflab.dry.guesses import Guesses
from rooflab.emulator.code import Action, Bits, Choice, Step
from rooflab.emulator.dataflow import restores_exec, writes_exec
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, EXEC, KNOWN, SCC, TRUE, UNKNOWN, VGPR, marks_of, select

_AND_OR = re.compile(r"s_(and|or)(n2|_not1)?_b(32|64)")
# Where these join a known index to an unknown value, the result may be a test of the index against a bound.
_DIFFERENCE = re.compile(r"[sv]_(sub|subrev)(_co|_nc)?_[iu](32|64)")


def tracking(step: Step, is_addressing: bool) -> Action:
    """The step, marking what it makes unknown. Only a step that addresses depend on is followed lane by lane."""
    assert step.run
    if step.tracks_unknowns:
        return step.run
    if step.name.startswith("v_cmp"):
        run = _comparison(step)
    elif writes_exec(step):
        return _exec_write(step)
    elif is_addressing and (bitwise := _AND_OR.fullmatch(step.name)):
        return _and_or(step, is_and=bitwise[1] == "and", inverts=bool(bitwise[2]))
    else:
        run = _plain(step, step.choices if is_addressing else {})
    return _noting_bounds(step, run) if is_addressing and (step.compared or _DIFFERENCE.match(step.name)) else run


def _unknown_in(waves: Waves, step: Step, reads: list[Bits]) -> np.ndarray:
    """The marks of a result: every bit, in the lanes in which an input has an unknown one."""
    file, found = waves.registers, KNOWN
    for key, bits in reads:
        if (marks := file[~key]) is UNKNOWN:
            return UNKNOWN
        if marks is not KNOWN:
            found = found | marks & bits
    if found is KNOWN:
        return KNOWN
    lanes = found != 0
    if step.crosses_lanes and not step.name.startswith("v_mbcnt"):  # That reads only a scalar mask of other lanes.
        return UNKNOWN if lanes.any() else KNOWN
    return marks_of(lanes if waves.active is None or step.unit == "scalar" else lanes & waves.active)


def _unknown_in_choice(waves: Waves, step: Step, choice: Choice) -> np.ndarray:
    """Where the mask is known, only the side that it picks matters."""
    file, undecided = waves.registers, waves.unknown_lanes(choice.mask)
    no, yes = (KNOWN if key is None else file[~key] for key in choice.keys)
    if no is yes is KNOWN and not undecided.any():
        return KNOWN
    masked = Guesses.of(waves).reporter.front_end.masked_offset
    if (
        undecided.any()
        and masked is not None
        and any(
            marks is KNOWN and (read(waves) == masked).all()
            for marks, read in zip((no, yes), choice.readers, strict=True)
        )
    ):
        Guesses.of(waves).masked_offsets.add(step.index)
    return marks_of(undecided | (select(waves.mask(choice.mask), yes, no) != 0))


def _plain(step: Step, choices: dict[int, Choice]) -> Action:
    """A vector result that is wholly unknown is not computed."""
    flows = [(reads, writes, choices.get(n)) for n, (reads, writes) in enumerate(step.flows) if writes]
    is_skippable, run = bool(flows) and all(key >= VGPR for key, _ in step.writes), step.run
    assert run

    def tracked(waves: Waves) -> None:
        marks = [
            _unknown_in_choice(waves, step, choice) if choice else _unknown_in(waves, step, reads)
            for reads, _, choice in flows
        ]
        if not is_skippable or any(each is not UNKNOWN for each in marks):
            if step.compared and all(each is KNOWN for each in marks):
                _log_comparison(waves, step)
            run(waves)
        for (_, writes, _), unknown in zip(flows, marks, strict=True):
            for key, bits in writes:
                waves.mark(key, bits, unknown if key >= VGPR or unknown is KNOWN else UNKNOWN)

    return tracked


def _log_comparison(waves: Waves, step: Step) -> None:
    if on_comparison := Guesses.of(waves).on_comparison:
        on_comparison(waves, step)


def _comparison(step: Step) -> Action:
    """A comparison is taken as true in the lanes where it is unknown. If it writes EXEC, those lanes are guessed."""
    reads, written, run, sets_exec = step.reads, [key for key, _ in step.writes], step.run, writes_exec(step)
    assert run

    def tracked(waves: Waves) -> None:
        marks, active = _unknown_in(waves, step, reads), TRUE if waves.active is None else waves.active
        if marks is KNOWN:
            if step.compared:
                _log_comparison(waves, step)
            run(waves)
            waves.registers.update((~key, KNOWN) for key in written)
            return
        undecided = (marks != 0) & active
        holds = undecided if not sets_exec or Guesses.of(waves).mask(waves, step) else ~TRUE
        if marks is not UNKNOWN:
            run(waves)
            holds = holds | waves.mask(written[0]) & ~undecided
        for key in written[:: waves.lanes // 32]:
            waves.set_mask(key, holds)
            if key != EXEC:
                waves.set_unknown_lanes(key, undecided)
        waves.read_exec()

    return tracked


def _exec_write(step: Step) -> Action:
    """EXEC is never unknown: where it would be, the lanes are guessed on or off."""
    inputs = [key for key, _ in step.reads if key not in (EXEC, EXEC + 1)]
    written, run = [key for key, _ in step.writes], step.run
    is_closing, is_inverted = restores_exec(step), bool(re.fullmatch(r"s_(andn2|and_not1)_b\d+", step.name))
    # The others switch to the `else` side of a mask that was guessed already, or save EXEC and turn on every lane.
    is_narrowing = is_inverted or bool(re.fullmatch(r"s_(and_saveexec|and|mov)_b\d+", step.name))
    assert run

    def tracked(waves: Waves) -> None:
        file, guesses = waves.registers, Guesses.of(waves)
        if is_narrowing and waves.unknown(inputs):
            undecided = [file[~key] & file[EXEC + word] for word, key in enumerate(inputs)]
            if any(bits.any() for bits in undecided):
                is_set = guesses.mask(waves, step) != is_inverted
                for key, bits in zip(inputs, undecided, strict=True):
                    file[key] = file[key] | bits if is_set else file[key] & ~bits
        run(waves)
        file.update((~key, KNOWN) for key in written)
        if is_closing:
            guesses.rejoin(waves, step.index, is_branch=False)

    return tracked


def _and_or(step: Step, is_and: bool, inverts: bool) -> Action:
    """A known 0 decides an `and`, and a known 1 an `or`. So lanes that a known mask turns off are never guessed on."""
    inputs, written = [key for key, _ in step.reads], [key for key, _ in step.writes if key != SCC]
    plain, run = _plain(step, {}), step.run
    assert run
    if len(inputs) != 2 * len(written):
        return plain

    def tracked(waves: Waves) -> None:
        if not waves.unknown(inputs):
            plain(waves)
            return
        file, marks = waves.registers, []
        for first, second in zip(inputs, inputs[len(written) :], strict=False):
            a, b = file[first], ~file[second] if inverts else file[second]
            a, b = (a, b) if is_and else (~a, ~b)
            marks.append((file[~first] | file[~second]) & (a | file[~first]) & (b | file[~second]))
        run(waves)
        for key, unknown in zip(written, marks, strict=True):
            waves.mark(key, ALL_BITS, unknown)
        file[~SCC] = UNKNOWN if waves.unknown(written) else KNOWN

    return tracked


def _noting_bounds(step: Step, run: Action) -> Action:
    """Tells the guesses when an index (a known value that varies) meets an unknown value, which may be its bound."""
    keys = [key for key, _ in step.reads]

    def tracked(waves: Waves) -> None:
        if waves.unknown(keys, waves.active):
            in_loop = waves.machine.code.instructions[step.index].loop_depth > 0
            known = (waves.registers[key] for key in keys if not waves.unknown([key], waves.active))
            if any(in_loop or value.size > 1 for value in known):
                Guesses.of(waves).selective.add(step.index)
        run(waves)

    return tracked
