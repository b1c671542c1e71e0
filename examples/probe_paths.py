"""A controller probes every path, finds the gray one, and denies it."""

import numpy as np

from mrc_driver import Ev, EvMode
from mrc_driver.verbs import Access, connect
from mrc_sim.devices import open_devices

T1S, ROUNDS = 4, 16
GRAY_SWITCH = {"kind": "gray", "target": "t1:0:2", "loss": 0.3}

with open_devices(2, fabric={"routing": "structured"}, fault=[GRAY_SWITCH]) as (a, b):
    # Under structured routing the low bits of an EV name its T1. Ports count from 1.
    ports = range(1, a.query_device().planes + 1)
    evs = [Ev(0xC000 | t1, port) for port in ports for t1 in range(T1S)]
    a_paths, b_paths = (d.nic.create_ev_profile(evs, EvMode.STRUCTURED, backups=0) for d in (a, b))
    a_pd, b_pd = a.alloc_pd(), b.alloc_pd()
    sender, receiver = a_pd.create_qp(a.create_cq()), b_pd.create_qp(b.create_cq())

    for n, ev in enumerate(evs):
        rtts = a.probe_ev(receiver.address(), a_paths, [n] * ROUNDS)
        lost = rtts.count(None)
        gray = lost > ROUNDS // 8
        print(f"port {ev.port}, T1 {ev.value % T1S}: {lost} of {ROUNDS} lost" + gray * ", denied")
        if gray:
            a_paths.deny(n)
            b_paths.deny(n)  # so that the replies keep off it too

    sender.to_init(a_paths)
    receiver.to_init(b_paths)
    connect(sender, receiver)
    source = np.ones(32768, np.uint8)
    a_pd.reg_mr(source)
    target = b_pd.reg_mr(np.zeros_like(source), Access.REMOTE_WRITE)
    for _ in range(8):
        sender.post_send(source, target.remote())
    sender.send_cq.wait(8)
    print("8 writes done,", a.nic.counters()["tx_retransmits"], "packets resent")
