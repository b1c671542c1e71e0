"""Bandwidth and latency of RDMA Writes, in the columns of ib_write_bw and ib_write_lat.

Times are the devices' own: simulated, unless they are boards.
"""

import argparse

import numpy as np

from mrc_driver import PRESETS
from mrc_driver.verbs import Access, Context, Mr, Qp, connect
from mrc_sim.devices import open_devices

BANDWIDTH = ("#bytes", "#iterations", "BW peak[Gb/sec]", "BW average[Gb/sec]", "MsgRate[Mpps]")
LATENCY = (
    *("#bytes", "#iterations", "t_min[usec]", "t_max[usec]", "t_typical[usec]", "t_avg[usec]"),
    *("t_stdev[usec]", "99% percentile[usec]", "99.9% percentile[usec]"),
)
End = tuple[Qp, Mr]


def open_end(device: Context, size: int) -> End:
    pd = device.alloc_pd()
    qp = pd.create_qp(device.create_cq(128), device.create_cq(4), max_send_wr=128, max_recv_wr=1)
    return qp, pd.reg_mr(np.ones(size, np.uint8), Access.REMOTE_WRITE)


def bandwidth(ends: list[End], size: int, iterations: int) -> list[float]:
    """Keep the send queue full."""
    (qp, source), (_, target) = ends
    clock, posted, completed = qp.context.clock, [], []
    while len(completed) < iterations:
        while qp.send_room and len(posted) < iterations:
            posted.append(clock.now_us)
            qp.post_send(source.buffer[:size], target.remote())
        qp.send_cq.wait()
        completed.append(clock.now_us)
    # The peak is the best rate of any run of messages, from its first post to its last completion.
    ends_us, counts = np.array(completed), np.arange(1, iterations + 1)
    peak = max(max(counts[: iterations - n] / (ends_us[n:] - at)) for n, at in enumerate(posted))
    average = iterations / (completed[-1] - posted[0])
    return [peak * size * 8e-3, average * size * 8e-3, average]


def latency(ends: list[End], size: int, iterations: int) -> list[float]:
    """Half of each round of a ping-pong. An immediate value tells each side of the arrival."""
    clock, halves = ends[0][0].context.clock, []
    for n in range(iterations):
        began = clock.now_us
        for (qp, source), (peer, target) in (ends, ends[::-1]):
            peer.post_recv()
            qp.post_send(source.buffer[:size], target.remote(), imm_data=n)
            peer.recv_cq.wait()
        halves.append((clock.now_us - began) / 2)
        for qp, _ in ends:
            qp.send_cq.wait()
    summaries = (np.min, np.max, np.median, np.mean, np.std)
    return [*(summary(halves) for summary in summaries), *np.percentile(halves, (99, 99.9))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--sizes", type=int, nargs="+", default=[64, 4096, 32768])
    parser.add_argument("-n", "--iters", type=int, default=100)
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    arguments = parser.parse_args()
    if min(arguments.iters, *arguments.sizes) < 1:
        parser.error("sizes and iterations must be at least 1")

    with open_devices(2, nic={"preset": arguments.preset}) as devices:
        ends = [open_end(device, max(arguments.sizes)) for device in devices]
        connect(ends[0][0], ends[1][0])
        for columns, test in ((BANDWIDTH, bandwidth), (LATENCY, latency)):
            print(*columns, sep="  ")
            for size in arguments.sizes:
                figures = (f"{figure:.3f}" for figure in test(ends, size, arguments.iters))
                row = zip(columns, (size, arguments.iters, *figures), strict=True)
                print(*(f"{value:>{len(title)}}" for title, value in row), sep="  ")


if __name__ == "__main__":
    main()
