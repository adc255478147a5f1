"""Real processes, forked from a server that has done the slow imports and nothing else."""

import multiprocessing
import os
import socket
import subprocess
import sys
from multiprocessing import forkserver
from unittest import mock

from tests.support.running import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
# Only a hang comes near this.
PATIENCE = 240


def start_the_server():
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        forkserver.ensure_running()
    return "forkserver"


def _call(connection, environment, function, args):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        connection.send(function(*args))
    except Exception as error:
        connection.send(error)


class Child:
    def __init__(self, function, *args, **environment):
        self._connection, theirs = _CONTEXT.Pipe()
        arguments = theirs, {**os.environ, **environment}, function, args
        self.process = _CONTEXT.Process(target=_call, args=arguments)
        # The server takes no `sys.path` from this process.
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            self.process.start()

    def outcome(self):
        """What the function returned or raised, or else the exit code."""
        try:
            assert self._connection.poll(PATIENCE), "the process hangs"
            return self._connection.recv()
        except EOFError:
            self.process.join(PATIENCE)
            return self.process.exitcode
        finally:
            self.process.join(5)
            self.process.kill()


def in_new_process(function, *args):
    if isinstance(outcome := Child(function, *args).outcome(), Exception):
        raise outcome
    return outcome


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def on_two_ranks(function, *args):
    """Each rank's outcome. They are started as a cluster's launcher would start them."""
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0"}
    ranks = [Child(function, rank, *args, LOCAL_RANK=str(rank), **cluster) for rank in range(2)]
    return [rank.outcome() for rank in ranks]


def python(*args, with_tests=True, **options):
    """A wholly new interpreter."""
    environment = os.environ | ({"PYTHONPATH": str(ROOT)} if with_tests else {})
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        **options,
    )


def output_of(process):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, output
    return output
