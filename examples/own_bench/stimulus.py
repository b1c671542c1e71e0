"""Writes what bench.v plays: the register writes and the memory of a host that writes to itself.

Any other source of stimulus would do. The simulation itself has no Python in it.
"""

from pathlib import Path

from mrc_driver import Nic, QpOptions, preset, registers

CONFIG = preset("tiny")
MESSAGES = {5: 700, 4093: 9, 8192: 0, 9001: 300}  # offset: length


class Recorder:
    """A `Device` that only takes notes."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, int]] = []
        self.memory = bytearray()

    def read32(self, offset: int) -> int:
        known = {r.offset: int(getattr(CONFIG, name)) for name, r in registers.PARAMETERS.items()}
        return known.get(offset, registers.MAGIC)

    def write32(self, offset: int, value: int) -> None:
        self.writes.append((offset, value))

    def alloc(self, size: int) -> int:
        address = len(self.memory)
        self.memory += bytes(size + -size % 4096)
        return address

    def read(self, address: int, length: int) -> bytes:
        return bytes(self.memory[address : address + length])

    def write(self, address: int, data: bytes) -> None:
        self.memory[address : address + len(data)] = data


device = Recorder()
nic = Nic(device, mac=0x020000000001, ipv6="fd00::1", seed=1)
source = nic.register_memory(device.alloc(16384), 16384)
target = nic.register_memory(device.alloc(16384), 16384, remote_write=True)
device.write(source.address, bytes(n * 7 % 251 for n in range(16384)))
cq = nic.create_cq(16)
a, b = (nic.create_qp(cq, QpOptions(mtu=256), send_depth=4) for _ in range(2))
a.connect(b.address())
b.connect(a.address())
for offset, length in MESSAGES.items():
    a.post_write(source.sge(offset, length), target.address + offset + 1, target.r_key)

Path("registers.hex").write_text("".join(f"{at:04x}{value:08x}\n" for at, value in device.writes))
Path("memory.hex").write_text(device.memory.hex("\n") + "\n")
