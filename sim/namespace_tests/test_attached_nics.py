"""`mrc serve --attach`, facing Linux. Each test runs this file again in namespaces of its own."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "sim/tests"))

from served import MRC, End, join, served  # noqa: E402

from mrc_driver import PortsChanged  # noqa: E402

HOSTS = {6: {"a": "fd00::a", "b": "fd00::b"}, 4: {"a": "10.0.0.1", "b": "10.0.0.2"}}
GATEWAY = {6: "fe80::1", 4: "169.254.0.1"}


def inside(namespace, *command):
    return ["ip", "netns", "exec", namespace, *command] if namespace else list(command)


def run(namespace, *command, **options):
    done = subprocess.run(inside(namespace, *command), capture_output=True, text=True, **options)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def ip(namespace, *commands):
    run(namespace, "ip", "-batch", "-", input="\n".join(commands))


def wait_until(done):
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ping(namespace, *arguments):
    run(namespace, "ping", "-q", "-c1", "-w30", *arguments)


def raise_link(router, host, version):
    """A link that goes down takes its routes with it."""
    address = f"{GATEWAY[version]}/{64 if version == 6 else 32}"
    ip(
        router,
        f"link set dev {host} mtu 4200 up",
        f"address replace {address} dev {host}" + " nodad" * (version == 6),
        f"route replace {HOSTS[version][host]} dev {host}",
    )


def build_planes(version):
    """Hosts a and b, and for each plane a router that drops 2% of what it forwards."""
    run(None, "mount", "-t", "tmpfs", "none", "/run")
    for name in ("a", "b", "r0", "r1"):
        run(None, "ip", "netns", "add", name)
    for plane, router in enumerate(("r0", "r1")):
        for knob in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
            run(router, "sh", "-c", f"echo 1 > /proc/sys/net/{knob}")
        for host in "ab":
            ip(router, f"link add name {host} type veth peer name p{plane} netns {host}")
            ip(host, f"link set p{plane} mtu 4200 up")
            raise_link(router, host, version)
        rule = "type filter hook forward priority 0; numgen inc mod 50 == 7 counter drop;"
        run(router, "nft", "-f", "-", input=f"table inet t {{\nchain c {{\n{rule}\n}}\n}}\n")


def dropped(router):
    return int(run(router, "nft", "list", "ruleset").partition("counter packets")[2].split()[0])


def forwarded(router):
    """The bytes that it has sent to each host."""
    links = json.loads(run(router, "ip", "-json", "-statistics", "link"))
    return np.array([k["stats64"]["tx"]["bytes"] for k in links if k["ifname"] in ("a", "b")])


def exchange(a, b, number, meanwhile=lambda: None):
    """Each writes its first half to the other's second half."""
    half = a.array.size // 2
    for n, (ours, theirs) in enumerate(((a, b), (b, a))):
        ours.array[:half] = np.random.default_rng(2 * number + n).integers(0, 256, half)
        ours.qp.post_send(ours.array[:half], theirs.mr.remote(theirs.array[half:]))
    meanwhile()
    for ours, theirs in ((a, b), (b, a)):
        ours.cq.wait()
        assert np.array_equal(ours.array[:half], theirs.array[half:])


def through_routers(version, *engine):
    build_planes(version)
    with ExitStack() as stack:
        capture = Path(stack.enter_context(tempfile.TemporaryDirectory()), "a.pcap")
        dump = ["tcpdump", "-B", "65536", "-U", "-i", "any", "-w", capture]
        tcpdump = subprocess.Popen(inside("a", *dump), stderr=subprocess.PIPE, text=True)
        stack.callback(tcpdump.kill)
        while "listening" not in (line := tcpdump.stderr.readline()):
            assert line
        servers = []
        for host, address in HOSTS[version].items():
            flags = [f"--attach={n}=p{n}" for n in (0, 1)] + ["--address", address]
            flags += [f"--gateway={n}={GATEWAY[version]}" for n in (0, 1)]
            servers.append(stack.enter_context(served(*flags, *engine, command=inside(host, *MRC))))
        for router in ("r0", "r1"):
            for host, address in HOSTS[version].items():
                ping(router, "-s", "4000", "-I", host, address)
        macs = [
            run(router, "ip", "neighbour", "show", address).split()[4] for router in ("r0", "r1")
        ]
        assert macs[0] != macs[1]

        with End(servers[0], 0, 1 << 20) as a, End(servers[1], 0, 1 << 20) as b:
            join(a, b)
            exchange(a, b, 0)
            exchange(a, b, 1, lambda: ip("r1", "link set dev b down"))
            heard = []
            wait_until(lambda: heard.extend(b.context.get_async_events()) or heard)
            exchange(a, b, 2)
            raise_link("r1", "b", version)
            wait_until(lambda: heard.extend(b.context.get_async_events()) or len(heard) > 1)
            assert heard == [PortsChanged(None, frozenset(ports)) for ports in ({1}, {1, 2})]
            # Each host must take the plane into use again, and one may do so before the other.
            before, rounds = forwarded("r1"), iter(range(3, 100))
            enough = before + 120 * 4200
            wait_until(lambda: exchange(a, b, next(rounds)) or all(forwarded("r1") > enough))
        for server in servers:
            result = server.stop()
            sent = next(flow for flow in result["flows"] if flow["src"] == 0)
            assert result["ok"] and sent["retransmits"] and min(sent["plane_packets"]) > 100
            assert bool(result["events_checked"]) == bool(engine)
        assert dropped("r0") > 10 and dropped("r1") > 2
        time.sleep(1.5)  # tcpdump takes its frames in batches
        tcpdump.send_signal(signal.SIGINT)
        assert "\n0 packets dropped by kernel" in tcpdump.communicate()[1]
        for file in (capture, servers[0].out / "wire.pcapng"):
            assert json.loads(run(None, *MRC, "check", file, "--json"))["verdict"] == "ok"


def two_rtl_nics_write_through_linux_routers():
    through_routers(6, "--engine", "rtl", "--check")


def two_golden_nics_write_through_linux_routers_over_ipv4():
    through_routers(4)


def cable():
    ip(None, "link add x type veth peer name y", "link set x mtu 4200 up", "link set y mtu 4200 up")


def nics_on_one_cable_find_each_other_in_a_vlan():
    cable()
    with (
        served("--attach", "1=x", "--address", "fd00::1", "--vlan", "1=7") as one,
        served("--attach", "1=y", "--address", "fd00::2", "--vlan", "1=7") as other,
    ):
        with End(one, 0) as a, End(other, 0) as b:
            join(a, b)
            exchange(a, b, 0)
        one.stop()
        read = ["tcpdump", "-nr", one.out / "wire.pcapng"]
        assert "fd00::2" in run(None, *read, "vlan 7 and udp and src fd00::2")


def on_a_tap_device_the_nic_faces_the_kernel_and_passes_on_the_rest():
    run(None, "mount", "-t", "tmpfs", "none", "/run")
    ip(None, "netns add behind", "tuntap add wire mode tap", "link set wire mtu 4200 up")
    ip(None, "address add 10.0.0.254/24 dev wire")
    with served("--attach", "0=wire", "--address", "10.0.0.1", "--tap", "0=rest"):
        ping(None, "10.0.0.1")
        ip(None, "link set rest netns behind")
        ip("behind", "link set rest up", "address add 10.0.0.7/24 dev rest")
        ping(None, "10.0.0.7")


def the_conformance_suite_tests_a_responder_through_an_interface():
    cable()
    with served("--attach", "0=x", "--mac", "0=02:00:00:00:00:01") as peer:
        conform = [*MRC, "conform", "--attach", "0=y", "--json", "--out", peer.out / "conform"]
        conform += ["--adapter", ROOT / "examples/conform/served_peer.py"]
        conform = ["env", f"MRC_SERVER={peer.socket}", *conform]
        tests = json.loads(subprocess.run(conform, capture_output=True).stdout)["tests"]
        others = [test for test in tests if test["verdict"] not in ("pass", "skipped")]
        assert all("may have been the network" in test["reason"] for test in others), others
        tests = [test for test in tests if test["verdict"] == "pass"]
        assert len(tests) >= 100
        # The same peer, unheard.
        ip(None, "link set x down")
        failed = subprocess.run(
            [*conform, "--only", tests[0]["name"]],
            capture_output=True,
        )
        assert failed.returncode == 1 and json.loads(failed.stdout)["tests"][0]["verdict"] == "fail"


def what_is_wrong_is_named():
    cable()
    ip(None, "link set y mtu 1500")
    for flags, reason in (
        ("--attach 0=nowhere", "no interface 'nowhere'"),
        ("--attach 0=lo", "not an Ethernet interface"),
        ("--attach 0=y", "y has an MTU of 1500, and packets need 4188"),
        ("--attach 2=x", "planes 0 to 1, not '2=x'"),
        ("--attach 0=x --attach 1=x", "an interface of its own"),
        ("--attach 0=x --gateway 1=fe80::1", "plane 1 has settings, but no --attach"),
        ("--attach 0=x --gateway 0=router", "--gateway 0=router"),
        ("--attach 0=x --mac 0=1", "a MAC address looks like"),
        ("--attach 0=x --vlan 0=5000", "vlan must be from 1 to 4094"),
        ("--attach 0=x --set fabric.loss=0.1", "its own loss"),
        ("--attach 0=x --address ff02::1", "cannot be the address of one host"),
        ("--address fd00::1", "need --attach or --vfio"),
        ("--vfio card", "a PCI address looks like"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            command = [*MRC, "serve", "--socket", "s", *flags.split()]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=60)
            assert done.returncode == 2 and reason in done.stderr, done.stderr
            assert not [path for path in Path(folder).rglob("*") if not path.is_dir()]


@pytest.mark.parametrize(
    "body",
    [
        two_rtl_nics_write_through_linux_routers,
        two_golden_nics_write_through_linux_routers_over_ipv4,
        nics_on_one_cable_find_each_other_in_a_vlan,
        on_a_tap_device_the_nic_faces_the_kernel_and_passes_on_the_rest,
        the_conformance_suite_tests_a_responder_through_an_interface,
        what_is_wrong_is_named,
    ],
)
def test_in_namespaces(body):
    # With its own process numbers too, so that nothing it started outlives it.
    alone = ["unshare", "-nmpf", "--mount-proc", "--kill-child"]
    # Not as root, for then tcpdump would change to a user that the namespace does not have.
    alone += ["--map-user=1", "--map-group=1", "--keep-caps"]
    command = [*alone, sys.executable, __file__, body.__name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
