"""Running C programs against a server."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

SWEEP = ("-a", "-s", str(1 << 20), "-n", "20", "--check")
SWEEP_SIZES = [1 << n for n in range(21)]


@contextmanager
def socket_path():
    """Not under pytest's folder, which may be too deep for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "server.sock")


def client_of(server, environment=os.environ):
    return {**environment, "MRC_SERVER": str(server.socket)}


def run(*command, environment, status=0, timeout=120, cwd=None):
    done = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextmanager
def listening(program, *flags, environment):
    """A benchmark's server on mrc1 and on loopback alone, and the rest of its client's command."""
    command = [program, "-d", "mrc1", "-p", "0", "--bind_source_ip", "127.0.0.1", *flags]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = re.fullmatch(r"Waiting for a client on port (\d+)\n", process.stdout.readline())
            assert port
            yield process, ("-d", "mrc0", "-p", port[1], "127.0.0.1")
        finally:
            process.kill()


def benchmark(program, *flags, environment, timeout=300):
    """Runs both ends. Gives the client's table, as a dictionary for each row."""
    with listening(program, *flags, environment=environment) as (process, to_it):
        table = run(program, *flags, *to_it, environment=environment, timeout=timeout).stdout
        assert process.wait(60) == 0
    print(table)
    heading, *rows = (line.strip() for line in table.splitlines()[3:-1])
    names = re.split(r"\s{2,}", heading)
    return [dict(zip(names, map(float, row.split()), strict=True)) for row in rows]
