"""The driver's slow path against Linux's own stack, in a network namespace of the test's own.

Each test runs this file again under `unshare`, with its own name.
"""

import select
import subprocess
import sys
import time
from functools import partial

import pytest

from mrc_driver import DriverError
from mrc_driver.tap import Tap
from mrc_sim.engines.engine import Engine
from mrc_sim.hosts.host import Host
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import US
from mrc_sim.scenario import parse_scenario

LINUX_MAC, PLANE_MAC = 0x060000000001, 0x020100000001


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Cabled:
    """A golden NIC whose plane 0 is cabled to Linux's interface `wire`."""

    def __init__(self):
        scenario, memory = parse_scenario({"nic": {"preset": "100g"}}), HostMemory()
        self._engine, self._wire = Engine(scenario), Tap("wire")
        card = self._engine.make_card(0, memory, lambda _, frame: self._wire.write(frame))
        self.ports = Host(0, scenario, self._engine.kernel, memory, card).nic.ports
        self.ports.retry_ns = 1e6
        self.readers = {self._wire: lambda frame: card.receive(0, frame.ljust(60, b"\0"))}
        ip(
            "link set wire address 06:00:00:00:00:01 mtu 4270 up",
            "address add 10.0.0.254/24 dev wire",
            "address add fd00::fe/64 dev wire nodad",
            "address add fe80::1/64 dev wire nodad",
        )

    def run_until(self, done):
        deadline = time.monotonic() + 20
        while not done():
            assert time.monotonic() < deadline
            for tap in select.select(list(self.readers), [], [], 0.001)[0]:
                self.readers[tap](tap.read())
            self._engine.run_until(lambda: False, self._engine.kernel.now + 10 * US)

    def answers_ping(self, address, size=56):
        ping = subprocess.Popen(["ping", "-q", "-c1", "-W3", "-Mdo", f"-s{size}", address])
        self.run_until(lambda: ping.poll() is not None)
        return ping.returncode == 0


def linux_and_the_driver_resolve_and_ping_each_other():
    nic = Cabled()
    for gateway in ("10.0.0.254", "fd00::fe", "fe80::1"):
        nic.ports.configure(0, mac=PLANE_MAC, gateway=gateway, address="10.0.0.77")
        assert nic.ports.next_hop(0) is None
        nic.run_until(lambda: nic.ports.next_hop(0) == LINUX_MAC)
        nic.run_until(lambda gateway=gateway: nic.ports.neighbour(gateway) == LINUX_MAC)
    ip("neighbour flush all")
    for address in ("10.0.0.1", "10.0.0.77", "fd00::1", "fe80::1:ff:fe00:1%wire"):
        assert nic.answers_ping(address) and nic.answers_ping(address, 4221)


def the_rest_goes_through_a_tap_device():
    nic = Cabled()
    with Tap("host") as tap:
        nic.ports.on_frame = lambda _, frame: tap.write(frame)
        nic.readers[tap] = partial(nic.ports.send, 0)
        # Linux's other end goes to a second namespace, or the ping would take the loopback.
        setup = "read moved; ip link set host address 02:00:00:00:00:01 up"
        setup += "; ip address add 10.0.0.9/24 dev host; echo up; read done"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(["unshare", "-n", "sh", "-c", f"echo in; {setup}"], **pipes) as other:
            assert other.stdout.readline() == "in\n"
            ip(f"link set host netns {other.pid}")
            other.stdin.write("\n")
            assert other.stdout.readline() == "up\n"
            assert nic.answers_ping("10.0.0.9", 1400)


def a_tap_device_never_blocks_and_names_what_is_wrong():
    with Tap("idle") as tap:
        assert tap.read() is None
        tap.write(bytes(60))  # it is down
        with pytest.raises(DriverError, match="cannot open TAP idle"):
            Tap("idle")
    with pytest.raises(DriverError, match="TAP idle is closed"):
        tap.read()
    for name, message in (("lo", "another kind of interface"), ("x" * 16, "1 to 15 bytes")):
        with pytest.raises(DriverError, match=message):
            Tap(name)


@pytest.mark.parametrize(
    "body",
    [
        linux_and_the_driver_resolve_and_ping_each_other,
        the_rest_goes_through_a_tap_device,
        a_tap_device_never_blocks_and_names_what_is_wrong,
    ],
)
def test_in_a_namespace(body):
    command = ["unshare", "-Urn", sys.executable, __file__, body.__name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
