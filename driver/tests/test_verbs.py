"""The verbs API on golden NICs: its state rules, its buffers and what its errors say."""

import numpy as np
import pytest

from mrc_driver import DriverError, EvState, PortsChanged, QpFailed, Status
from mrc_driver.config import FIRST_QP
from mrc_driver.verbs import Access, CompletionError, QpState, WaitTimeout, connect
from mrc_sim.devices import open_devices
from mrc_sim.errors import InputError
from mrc_sim.hosts.host import CardDevice


class End:
    def __init__(self, device, access=Access.REMOTE_WRITE):
        self.device, self.pd, self.cq = device, device.alloc_pd(), device.create_cq()
        self.array = np.zeros((8, 100), np.int32)
        self.mr = self.pd.reg_mr(self.array, access)
        self.qp = self.pd.create_qp(self.cq, max_recv_wr=4)


def model_of(context):
    """The golden model behind a context, which has what no register shows."""
    return context.nic.device.read32.__self__.model


@pytest.fixture
def copies(monkeypatch):
    """Devices that reach only their own memory, as a board on a serial line does."""
    opened = CardDevice.__init__

    def without_map(device, *parts):
        opened(device, *parts)
        del device.map

    monkeypatch.setattr(CardDevice, "__init__", without_map)


@pytest.fixture
def ends():
    with open_devices(2, on="golden") as devices:
        yield [End(device) for device in devices]


@pytest.fixture
def pair(ends):
    connect(ends[0].qp, ends[1].qp)
    return ends


def test_slices_are_gathered_into_a_slice_and_nothing_else_changes(pair):
    a, b = pair
    a.array[:] = np.arange(800).reshape(8, 100)
    b.qp.post_recv(7)
    a.qp.post_send([a.array[5], a.array[1]], b.mr.remote(b.array[2:4]), imm_data=np.int32(99))
    while not (arrivals := b.cq.poll()):
        pass
    assert [(c.wr_id, c.immediate, c.length) for c in arrivals] == [(7, 99, 800)]
    b.mr.sync()
    assert np.array_equal(b.array[2:4], a.array[[5, 1]])
    assert not b.array[:2].any() and not b.array[4:].any()


def test_a_qp_goes_through_its_states_in_order_and_receives_in_rtr(ends):
    a, b = ends
    with pytest.raises(DriverError, match=r"in RESET, and post_recv needs INIT.*call to_init"):
        a.qp.post_recv()
    for end, peer in (ends, ends[::-1]):
        end.qp.to_init()
        with pytest.raises(DriverError, match="call to_rtr first"):
            end.qp.to_rts()
        end.qp.to_rtr(peer.qp.address())
    with pytest.raises(DriverError, match="in RTR, and post_send needs RTS; call to_rts"):
        a.qp.post_send(a.array, b.mr.remote())
    a.qp.to_rts()
    a.qp.post_send(a.array, b.mr.remote())
    assert a.cq.wait()[0].length == 3200 and b.qp.state is QpState.RTR


@pytest.mark.parametrize("on", ["golden", "rtl"])
def test_the_timeout_and_retries_given_at_rts_hold(on, tmp_path):
    with open_devices(2, on=on, out=tmp_path) as devices:
        a, b = map(End, devices)
        a.qp.to_init()
        a.qp.to_rtr(b.qp.address())
        a.qp.to_rts(timeout=4, retry_linear=2, retry_exponential=0)
        began = a.device.clock.now_us
        a.qp.post_send(a.array[0], b.mr.remote())
        with pytest.raises(CompletionError, match=r"RETRY_EXC_ERR.*RTR or RTS"):
            a.cq.wait()
        assert 3 * 16.384 < a.device.clock.now_us - began < 4 * 16.384
        assert a.qp.state is QpState.ERR


def test_a_failed_qp_says_why_flushes_and_works_again_after_a_reset(pair):
    a, b = pair
    closed_to_peers = b.pd.reg_mr(bytearray(3200))
    for target in (b.mr, closed_to_peers, b.mr):
        a.qp.post_send(a.array, target.remote())
    with pytest.raises(CompletionError, match=r"Access\.REMOTE_WRITE") as failure:
        a.cq.wait(5)
    assert failure.value.status is Status.REM_ACCESS_ERR
    a.qp.post_send(a.array, b.mr.remote())
    with pytest.raises(CompletionError, match="WR_FLUSH_ERR"):
        a.cq.wait()
    assert QpFailed(a.qp.qp_num, Status.REM_ACCESS_ERR) in a.device.get_async_events()
    for end in pair:
        end.qp.to_reset()
    connect(a.qp, b.qp)
    a.qp.post_send(a.array, b.mr.remote())
    assert a.cq.wait()[0].status is Status.SUCCESS


def test_to_err_flushes_what_is_posted(pair):
    a, _ = pair
    a.qp.post_recv(3)
    a.qp.to_err()
    with pytest.raises(CompletionError, match=r"request 3 .*WR_FLUSH_ERR"):
        a.cq.wait(2)


def test_req_notify_raises_the_interrupt_once_for_each_call(pair):
    a, b = pair
    completions = model_of(a.device).completions

    def interrupts_after_a_write():
        a.qp.post_send(a.array, b.mr.remote())
        a.cq.wait()
        return completions.interrupts

    assert interrupts_after_a_write() == 0
    a.cq.req_notify()
    a.device.sleep(10)
    assert completions.interrupts == 0
    assert [interrupts_after_a_write() for _ in range(2)] == [1, 1]
    a.cq.req_notify()
    assert interrupts_after_a_write() == 2


def test_set_mpr_changes_the_window_that_the_peer_keeps_to():
    with open_devices(2, on="golden", nic={"preset": "100g"}) as devices:
        a, b = map(End, devices)
        sender, receiver = (end.pd.create_qp(end.cq, dynamic_mpr=True) for end in (a, b))
        with pytest.raises(DriverError, match="set_mpr needs RTR or RTS"):
            receiver.set_mpr(256)
        connect(sender, receiver)
        requestor = model_of(a.device).requestor
        for packets in (256, 640):
            receiver.set_mpr(packets)
            sender.post_send(a.array, b.mr.remote())
            a.cq.wait()
            assert receiver.options.mpr == packets
            assert requestor.qp(sender.qp_num - FIRST_QP).window.mpr == packets // 128


def test_a_region_is_the_array_itself_and_no_byte_beside_it_is_touched(pair):
    a, b = pair
    around = np.zeros(10_000, np.uint8)
    whole = b.pd.reg_mr(around[3:-5], Access.REMOTE_WRITE)
    part = b.pd.reg_mr(around[3203:-5], Access.REMOTE_WRITE)
    a.array[:] = -1
    a.qp.post_send(a.array, whole.remote(around[3:3203]))
    a.qp.post_send(a.array, part.remote(around[-3205:-5]))
    a.cq.wait(2)
    assert list(np.flatnonzero(around)) == [*range(3, 3203), *range(6795, 9995)]


def test_where_regions_are_copies_writable_ones_may_not_overlap(copies, pair):
    b = pair[1]
    with pytest.raises(DriverError, match="overlaps the MR with rkey"):
        b.device.alloc_pd().reg_mr(b.array[7, 99:], Access.REMOTE_WRITE)
    b.pd.reg_mr(b.array[7])
    b.mr.close()
    b.pd.reg_mr(b.array[:4], Access.REMOTE_WRITE)
    b.pd.reg_mr(b.array[4:], Access.REMOTE_WRITE)


def test_sync_and_flush_bring_a_copy_up_to_date_part_by_part(copies, pair):
    a, b = pair
    a.array[:], b.array[2:4] = 1, 2
    b.mr.flush(b.array[2])
    a.qp.post_send(a.array[:2], b.mr.remote())
    a.cq.wait()
    assert list(b.array[:4, 0]) == [0, 0, 2, 2]
    b.mr.sync(b.array[1])
    assert list(b.array[:4, 0]) == [0, 1, 2, 2]
    b.mr.sync()
    assert list(b.array[:4, 0]) == [1, 1, 2, 0]


def test_a_denied_port_is_reported_to_the_peer(pair):
    a, b = pair
    a.device.nic.controller.deny_port(1)
    b.device.sleep(50)
    assert a.device.nic.controller.enabled_ports == {2}
    assert b.device.get_async_events() == [PortsChanged(a.qp.address().ip, frozenset({2}))]


def test_a_dead_switch_shows_in_ev_states_and_events():
    with open_devices(2, on="golden", fault=[{"target": "t1:0:1"}]) as devices:
        a, b = map(End, devices)
        qp = a.pd.create_qp(a.cq, mtu=256, ev_events=True)
        connect(qp, b.qp)
        qp.post_send(a.array, b.mr.remote())
        a.cq.wait()
        bad = {ev for ev in range(16) if qp.ev_state(ev) is EvState.ASSUMED_BAD}
        assert bad and bad == {event.ev for event in a.device.get_async_events()}


def test_a_region_of_another_domain_is_out_of_reach(pair):
    a, b = pair
    other = b.device.alloc_pd().reg_mr(bytearray(3200), Access.REMOTE_WRITE)
    a.qp.post_send(a.array, other.remote())
    with pytest.raises(CompletionError, match="REM_ACCESS_ERR"):
        a.cq.wait()


def test_a_wait_that_times_out_loses_nothing(pair):
    a, b = pair
    a.qp.post_send(a.array, b.mr.remote(), wr_id=5)
    with pytest.raises(WaitTimeout, match="1 of 2 completions"):
        a.cq.wait(2, timeout_us=200)
    assert [completion.wr_id for completion in a.cq.poll()] == [5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: a.qp.post_send(a.array.copy(), b.mr.remote()), "not registered in PD 1"),
        (lambda a, b: a.qp.post_send(a.array[:, 0], b.mr.remote()), "not contiguous"),
        (lambda a, b: a.qp.post_send(a.array, b.mr.remote(b.array[0])), "the target only 400"),
        (lambda a, b: a.qp.post_send(a.array, b.mr), r"an MR's remote\(\)"),
        (lambda a, b: a.mr.sync(b.array), "no part of"),
        (lambda a, b: a.pd.reg_mr(b"fixed", Access.REMOTE_WRITE), "read-only"),
        (lambda a, b: a.pd.reg_mr([1, 2]), "not list"),
        (lambda a, b: a.pd.reg_mr(np.array([None])), "Python objects"),
        (lambda a, b: a.pd.reg_mr(np.zeros(0)), "empty"),
        (lambda a, b: a.pd.create_qp(b.cq), "another device"),
        (lambda a, b: a.pd.create_qp(a.cq, mut=1), "no option 'mut'"),
        (lambda a, b: a.pd.close(), "first close the MR with rkey .*, QP 3"),
        (lambda a, b: a.cq.close(), "first close QP 3"),
        (lambda a, b: (a.qp.close(), a.qp.post_recv()), "QP 3 is closed"),
    ],
)
def test_a_wrong_call_says_what_to_change(pair, call, message):
    with pytest.raises(DriverError, match=message):
        call(*pair)


def test_closed_objects_give_their_room_back(copies, ends):
    device = ends[0].device
    addresses = set()
    for _ in range(2 * device.query_device().mrs):
        with device.alloc_pd() as pd, device.create_cq() as cq:
            with pd.reg_mr(bytes(5000)) as mr, pd.create_qp(cq):
                addresses.add(mr.addr)
    assert len(addresses) == 1


def test_leaving_a_block_does_not_hide_the_error_that_ended_it(pair):
    a, b = pair
    with pytest.raises(KeyError), a.mr:
        a.qp.post_send(a.array, b.mr.remote())
        raise KeyError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on": "goldne"}, "golden, rtl, or 2 serial ports"),
        ({"flow": []}, "not 'flow'"),
        ({"nic": {"transport": "rc"}}, "only"),
        ({"fabric": {"los": 1}}, "nearest is 'loss'"),
    ],
)
def test_devices_that_cannot_be_opened(arguments, message):
    with pytest.raises(InputError, match=message), open_devices(2, **arguments):
        pass


def test_receives_are_flushed_from_a_qp_that_was_never_connected(ends):
    a, _ = ends
    a.qp.to_init()
    a.qp.post_recv(7)
    a.qp.to_err()
    assert [(c.wr_id, c.status) for c in a.cq.poll()] == [(7, Status.WR_FLUSH_ERR)]


def test_sizes_and_flags_may_be_any_integers(ends):
    a, _ = ends
    assert a.device.create_cq(np.int64(5000)).ring.size == 8192
    assert a.pd.reg_mr(np.zeros(4), Access.REMOTE_WRITE.value).buffer.size == 4
    with pytest.raises(DriverError, match="flags of Access"):
        a.pd.reg_mr(np.zeros(4), 1 << 20)
