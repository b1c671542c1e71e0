"""A small build without NSCC, SRv6 and gather lists: it works, and refuses what it lacks."""

import pytest
from wire_tools import MTU, all_succeed, counters, forge_write, inject, packets, quick

from mrc_driver import DriverError, Ev, EvMode, Nscc, Status
from mrc_driver.commands import Algorithm, Encapsulation, Op
from mrc_driver.config import OPTIONAL
from mrc_driver.rings import WQE

SMALL = {"cc": "fixed", "parameters": dict.fromkeys(OPTIONAL, False)}


@quick(nic=SMALL, fabric={"loss": 0.05})
def test_writes_and_losses_need_none_of_them(net):
    a, b = net.connect(congestion=None)
    assert a.host.nic.config.left_out == 0b111
    for end in (a, b):
        net.write(end, 40 * MTU + 1, src_offset=4001)
    assert all_succeed(net)
    assert counters(a)["tx_retransmits"] + counters(b)["tx_retransmits"] > 0


@quick(nic=SMALL, on=["golden"])
def test_the_driver_names_what_is_missing(net):
    a, _ = net.connect()
    message = net.message(a, 8)
    with pytest.raises(DriverError, match="built with gather=false"):
        a.qp.post_write(message.sges * 2, message.remote_address, message.r_key)
    with pytest.raises(DriverError, match="built with srv6=false"):
        a.host.nic.create_ev_profile([Ev(1, 1)], EvMode.SRV6)
    with pytest.raises(DriverError, match="built with nscc=false"):
        net.connect(congestion=Nscc(4000, 20))


@quick(nic=SMALL)
def test_past_the_driver_a_second_entry_is_an_error_and_the_rest_is_ignored(net):
    a, _ = net.connect()
    control = a.qp._control
    for ev in range(control.config.evs):
        index = a.qp.profile.number * control.config.evs + ev
        control.command(Op.SET_EV, index, entropy=0xC000 + ev, encapsulation=Encapsulation.SRV6)
    for profile in range(control.config.profiles):
        control.command(Op.SET_CC, profile, algorithm=Algorithm.NSCC, cwnd=4 * MTU)
    net.write(a, 20 * MTU)
    assert all_succeed(net)
    assert {packet.route.encapsulation for packet in packets(net, "data")} == {Encapsulation.PLAIN}

    message, entry = net.message(a, 8), a.qp._sq._next_entry
    message.checked = False
    message.post()
    a.host.memory.write(entry + WQE.fields["length2"].offset // 8, b"\x01")
    assert net.wait(message) == [Status.LOC_QP_OP_ERR]


@quick(nic=SMALL)
def test_it_still_takes_a_packet_with_an_outer_header(net):
    a, b = net.connect(first_psn=0)
    net.drop(lambda frame: frame.src == 1, times=None)
    message = net.message(a, 100)
    route = {"encapsulation": Encapsulation.SRV6, "outer_dest": 1}
    inject(net, b, forge_write(message, 0, route=route))
    assert message.target.read() == message.source.read()
