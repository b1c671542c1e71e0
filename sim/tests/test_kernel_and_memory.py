import random

import pytest

from mrc_sim.hosts.memory import DECERR, SLVERR, BusError, HostMemory
from mrc_sim.kernel import Kernel
from mrc_sim.traffic.buffers import Arena, Pattern


def test_events_run_by_time_then_in_the_order_added():
    kernel, seen = Kernel(), []
    for time_ps, name in [(5, "c"), (1, "b"), (5, "a"), (9, "late")]:
        kernel.at(time_ps, seen.append, name)
    kernel.run_to(7)
    assert (seen, kernel.now, kernel.next_time) == (["b", "c", "a"], 7, 9)
    with pytest.raises(ValueError, match="past"):
        kernel.at(6, print)


def test_run_until_stops_at_the_condition_or_the_limit():
    kernel, seen = Kernel(), []
    for time_ps in (10, 20, 30):
        kernel.at(time_ps, seen.append, time_ps)
    assert kernel.run_until(lambda: seen, 100) and kernel.now == 10
    assert not kernel.run_until(lambda: len(seen) == 3, 25) and kernel.now == 25


def test_two_gibibytes_cost_only_the_pages_used():
    memory = HostMemory()
    address = memory.alloc(1 << 31)
    assert address > 1 << 32 and address % 4096 == 0
    memory.write(address + (1 << 31) - 3, b"end")
    assert memory.read(address + (1 << 31) - 4, 4) == b"\0end"


def test_holes_and_failing_ranges_are_bus_errors():
    memory = HostMemory()
    address = memory.alloc(4096)
    memory.alloc(4096)
    for outside in (address - 1, address + 4095, address & 0xFFFF_FFFF):
        with pytest.raises(BusError) as caught:
            memory.read(outside, 2)
        assert caught.value.response == DECERR
    memory.fail(address + 8, 4)
    with pytest.raises(BusError) as caught:
        memory.write(address + 7, b"xy")
    assert caught.value.response == SLVERR
    memory.heal(address + 8, 4)
    assert memory.read(address + 7, 2) == b"\0\0"


def test_a_watcher_hears_only_of_its_range():
    memory, heard = HostMemory(), []
    address = memory.alloc(4096)
    memory.watch(address + 32, 32, lambda at, length: heard.append((at - address, length)))
    for offset in (28, 30, 64):
        memory.write(address + offset, b"four")
    assert heard == [(30, 4)]


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (-1, "guard byte at offset -1"),
        (70_000, "guard byte at offset 70000"),
        (69_999, "byte 69999"),
    ],
)
def test_one_wrong_byte_in_or_beside_a_target_is_found(offset, message):
    memory = HostMemory()
    arena = Arena(memory, 1 << 20)
    source, target = arena.take(70_000, 5), arena.take(70_000, 0)
    Pattern(1).fill(memory, source.address, source.length)
    target.clear()
    memory.write(target.address, source.read())
    assert target.difference_from(source) is None
    memory.write(target.address + offset, b"\0")
    assert message in target.difference_from(source)


def test_lent_bytes_behave_as_written_ones():
    rng, memory, model = random.Random(1), HostMemory(), bytearray(4096)
    base = memory.alloc(len(model))
    for _ in range(5000):
        at, data = rng.randrange(4000), rng.randbytes(rng.randrange(96))
        action = rng.choice(("lend", "lend", "write", "read", "read"))
        if action == "read":
            assert memory.read(base + at, len(data)) == model[at : at + len(data)]
        else:
            getattr(memory, action)(base + at, memoryview(data) if action == "lend" else data)
            model[at : at + len(data)] = data
    assert memory.read(base, len(model)) == model
