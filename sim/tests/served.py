"""A real `mrc serve` for a test, in a process of its own."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mrc_driver.verbs import Access, open_device

MRC = [sys.executable, "-m", "mrc_cli"]


class Served:
    def __init__(self, process, folder):
        self.process, self.socket, self.out = process, folder / "s", folder / "out"
        self._log = folder / "log"

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        """End it as Ctrl-C does, and return its result.json."""
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(300) == 0, self.log
        assert not self.socket.exists()
        return json.loads((self.out / "result.json").read_text())


@contextmanager
def served(*arguments, command=MRC, env=None):
    """Unless the test has ended the server, it must end well."""
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="mrc") as name:
        folder = Path(name)
        places = ["--socket", folder / "s", "--out", folder / "out"]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*command, "serve", *map(str, arguments), *places], stdout=log, stderr=log, env=env
            )
        server = Served(process, folder)
        try:
            deadline = time.monotonic() + 900  # the RTL may have to be compiled
            while not server.socket.exists():
                assert process.poll() is None and time.monotonic() < deadline, server.log
                time.sleep(0.02)
            yield server
            if process.returncode is None:
                assert server.stop()["ok"]
        except BaseException:
            print(server.log)
            raise
        finally:
            process.kill()
            process.wait()


class End:
    """A client with one QP and one writable array."""

    def __init__(self, server, device, size=20_000, **options):
        self.context = open_device(f"mrc{device}", server=server.socket)
        self.pd, self.cq = self.context.alloc_pd(), self.context.create_cq()
        self.array = np.zeros(size, np.uint8)
        self.mr = self.pd.reg_mr(self.array, Access.REMOTE_WRITE)
        self.qp = self.pd.create_qp(self.cq, max_recv_wr=4, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()

    def connect(self, address, profile=None):
        self.qp.to_init(profile)
        self.qp.to_rtr(address)
        self.qp.to_rts()


def join(a, b):
    a.connect(b.qp.address())
    b.connect(a.qp.address())
