"""An adapter for a peer on a network: here, the NIC of `mrc serve --attach`."""

import numpy as np

from mrc_cocotb.conform import Adapter, Region
from mrc_driver import QpAddress
from mrc_driver.verbs import Access, open_device


class ServedPeer(Adapter):
    mac, ipv6 = 0x02_00_00_00_00_01, "fd00::1"  # as given to the server's --mac and --address
    features = ("responder", "trim_nack", "service_time", "endpoint")
    max_wimm, qps = 8, 16
    patience_us = 100_000  # of real time
    context = None

    def start(self):
        if self.context:
            self.context.close()
        self.context = open_device("mrc0")
        self.pd, self.cq = self.context.alloc_pd(), self.context.create_cq()
        self.arrays, self.made = {}, {}

    def connect(self, c):
        ours = {"mtu": self.mtu, "max_wimm": self.max_wimm, "service_time": c.service_time}
        qp = self.pd.create_qp(self.cq, max_recv_wr=16, probe_interval_ns=8e6, **ours)
        limits = self.mtu, c.peer_mpr, c.peer_max_wimm, 0
        offers = False, True, c.service_time
        qp.to_init()
        qp.to_rtr(QpAddress(c.peer_mac, c.peer_ip, c.peer_qp, c.peer_psn, 1, *limits, *offers))
        self.made[qp.qp_num] = qp
        return qp.qp_num

    def register(self, data, remote_write):
        array = np.frombuffer(bytearray(data), np.uint8)
        mr = self.pd.reg_mr(array, Access.REMOTE_WRITE if remote_write else Access.LOCAL_READ)
        self.arrays[mr.rkey] = array
        return Region(mr.addr, mr.rkey)

    def read(self, region, length):
        return self.arrays[region.key][:length].tobytes()

    def post_receive(self, qp, wr_id):
        self.made[qp].post_recv(wr_id)

    def poll(self):
        return self.cq.poll()
