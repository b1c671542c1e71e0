"""Two processes write to each other through served NICs. Start `mrc serve` first."""

import multiprocessing
import sys

import numpy as np

from mrc_driver.verbs import Access, open_device

SIZES = [1 << n for n in range(21)]
REPEATS = int(sys.argv[1]) if len(sys.argv) > 1 else 1


def message(number, size):
    return np.random.default_rng(number).integers(0, 256, size, dtype=np.uint8)


def run(device, pipe, sends):
    """The sender writes each size, and the receiver checks it and answers with an empty write."""
    buffer = np.zeros(max(SIZES), np.uint8)
    with open_device(device) as context:
        pd, cq = context.alloc_pd(), context.create_cq()
        mr = pd.reg_mr(buffer, Access.REMOTE_WRITE)
        qp = pd.create_qp(cq, max_recv_wr=1)
        qp.to_init()
        qp.post_recv()
        pipe.send((qp.address(), mr.remote()))
        address, remote = pipe.recv()
        qp.to_rtr(address)
        qp.to_rts()
        pipe.send("ready"), pipe.recv()

        for number, size in enumerate(size for size in SIZES for _ in range(REPEATS)):
            if sends:
                buffer[:size] = message(number, size)
                qp.post_send(buffer[:size], remote, imm_data=number)
                cq.wait(2)  # our write, and the answer
                qp.post_recv()
            else:
                # Our last answer completes too, before this message or after it.
                arrived = next(c for c in cq.wait(2 if number else 1) if c.immediate is not None)
                assert (arrived.immediate, arrived.length) == (number, size)
                assert np.array_equal(buffer[:size], message(number, size))
                qp.post_recv()
                qp.post_send([], remote, imm_data=0)
        pipe.send("done"), pipe.recv()


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    receiver = multiprocessing.Process(target=run, args=("mrc1", theirs, False), daemon=True)
    receiver.start()
    theirs.close()
    run("mrc0", ours, True)
    receiver.join()
    if receiver.exitcode:
        sys.exit(1)
    print(f"{len(SIZES) * REPEATS} writes of 1 byte to 1 MiB arrived with exact data")
