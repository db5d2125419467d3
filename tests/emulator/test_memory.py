import random

from rooflab.emulator.memory import HOSTCALL, Memory


def test_allocations_never_meet_each_other_or_the_runtimes_own():
    memory, live, draw = Memory(), [], random.Random(0)
    for _ in range(3000):
        if live and draw.random() < 0.55:
            memory.free(live.pop(draw.randrange(len(live))))
        else:
            live.append(memory.allocate(draw.choice([1, 2**20, 2**31, 2**40])))
        spans = sorted((each.address, each.address + each.nbytes) for each in live)
        ends = [HOSTCALL, *(end for _, end in spans)]
        assert all(start - end >= 2**32 for (start, _), end in zip(spans, ends, strict=False))
