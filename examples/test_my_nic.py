"""A cocotb test of your own, with frames dropped, delayed and edited. Run it with pytest."""

from mrc_cocotb.testing import scripted
from mrc_driver import Status


def meddle(frame):
    if frame.kind == "data" and not frame.rtx:
        if frame.psn == 0:
            frame.drop()
        elif frame.psn == 1:
            frame.delay(ns=300)
        elif frame.psn == 2:
            frame.replace(frame.frame[:-1] + bytes([frame.frame[-1] ^ 1]))  # a wrong iCRC


@scripted(on=("golden", "icarus"), nic={"mtu": 256})
def test_a_write_survives_meddling(net):
    a, b = net.connect()
    net.fabric.hooks.append(meddle)
    net.write(a, 6 * 256)
    assert net.wait() == [Status.SUCCESS]  # lockstep, the data and guard bytes are checked too
    assert b.host.nic.counters()["drop_icrc"] == 1
    assert sorted(frame.psn for frame in net.frames if frame.kind == "data" and frame.rtx) == [0, 2]
