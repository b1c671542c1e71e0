"""A first RDMA Write, from one NumPy array to another."""

import numpy as np

from mrc_driver.verbs import Access, connect
from mrc_sim.devices import open_devices

source, target = np.arange(1000.0), np.zeros(1000)

with open_devices(2) as (a, b), a.alloc_pd() as a_pd, b.alloc_pd() as b_pd:
    with a_pd.reg_mr(source), b_pd.reg_mr(target, Access.REMOTE_WRITE) as target_mr:
        with a.create_cq() as a_cq, b.create_cq() as b_cq:
            with a_pd.create_qp(a_cq) as sender, b_pd.create_qp(b_cq) as receiver:
                connect(sender, receiver)  # RESET > INIT > RTR > RTS, at both ends
                sender.post_send(source, target_mr.remote())
                [completion] = a_cq.wait()
                target_mr.sync()  # needed only on a board that works on a copy

print(completion.status.name, completion.length, "bytes; equal:", np.array_equal(source, target))
