"""A ring all-reduce of NumPy arrays over Write with Immediate, while a switch dies silently."""

import numpy as np

from mrc_driver.verbs import Access, Context, connect
from mrc_sim.devices import open_devices

RANKS, CHUNK = 4, 1024
STEPS = 2 * (RANKS - 1)
DEAD_SWITCH = {"kind": "down", "target": "t1:0:1", "at_us": 30}


class Rank:
    def __init__(self, device: Context, values: np.ndarray) -> None:
        pd, self.device = device.alloc_pd(), device
        self.chunks = values.reshape(RANKS, CHUNK).copy()
        pd.reg_mr(self.chunks)
        # A place for each step, so that a fast neighbour never overwrites one that is unread.
        self.inbox = np.zeros((STEPS, CHUNK), values.dtype)
        self.inbox_mr = pd.reg_mr(self.inbox, Access.REMOTE_WRITE)
        self.to_next = pd.create_qp(device.create_cq(16), max_send_wr=STEPS)
        self.from_previous = pd.create_qp(device.create_cq(16), max_send_wr=1, max_recv_wr=STEPS)


def all_reduce(ranks: list[Rank]) -> None:
    for step in range(STEPS):
        for n, rank in enumerate(ranks):
            following, chunk = ranks[(n + 1) % RANKS], (n - step) % RANKS
            following.from_previous.post_recv(step)
            target = following.inbox_mr.remote(following.inbox[step])
            rank.to_next.post_send(rank.chunks[chunk], target, imm_data=chunk)
        for rank in ranks:
            [arrival] = rank.from_previous.recv_cq.wait()
            rank.inbox_mr.sync(rank.inbox[step])
            if step < RANKS - 1:  # the first lap sums, and the second hands the sums round
                rank.chunks[arrival.immediate] += rank.inbox[step]
            else:
                rank.chunks[arrival.immediate] = rank.inbox[step]
    for rank in ranks:
        rank.to_next.send_cq.wait(STEPS)


def main() -> None:
    values = np.random.default_rng(1).integers(1000, size=(RANKS, RANKS * CHUNK))
    with open_devices(RANKS, nic={"mtu": 1024}, fault=[DEAD_SWITCH]) as devices:
        ranks = [Rank(device, own) for device, own in zip(devices, values, strict=True)]
        for n, rank in enumerate(ranks):
            connect(rank.to_next, ranks[(n + 1) % RANKS].from_previous)
        began = devices[0].clock.now_us
        all_reduce(ranks)
        took = devices[0].clock.now_us - began
        resent = sum(device.nic.counters()["tx_retransmits"] for device in devices)
    right = all(np.array_equal(rank.chunks.ravel(), values.sum(axis=0)) for rank in ranks)
    print(f"{RANKS} ranks in {took:.0f} us, {resent} packets resent; sums right: {right}")


if __name__ == "__main__":
    main()
