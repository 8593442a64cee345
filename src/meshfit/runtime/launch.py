"""Starts ranks on this machine through torch's elastic agent, and brings their news home."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from meshfit.errors import MeshfitError, RunError
from meshfit.runtime import process
from meshfit.runtime.failure import summary
from meshfit.runtime.world import World, process_group

_LOOPBACK = "127.0.0.1"
_AGENT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.05
_TRAINING_MODULES = (
    "meshfit.runtime.trainer",
    "transformers.generation.utils",
    "transformers.masking_utils",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
)

T = TypeVar("T")
Emit = Callable[[Any], None]


def preload(training: bool) -> None:
    """Begins the ranks' imports once, in the background, in the process that they fork from.

    Only the first call counts. An accelerator's driver does not survive a fork, so there each
    rank imports for itself.
    """
    if _start_method() != "forkserver":
        return
    resource_tracker.ensure_running()
    before = set(psutil.Process().children())
    forkserver.set_forkserver_preload([__name__, *(_TRAINING_MODULES if training else ())])
    with _signals_restored():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Inherited: Ctrl-C is ours to report.
        forkserver.ensure_running()
    for server in set(psutil.Process().children()) - before:
        atexit.register(_end, server)


def launch(work: Callable[[World, Emit], T], ranks: int, threads: int, emit: Emit) -> T:
    """Runs `work` on each of `ranks` new processes, and returns the result of rank 0.

    What rank 0 emits reaches `emit` in this process. When a rank fails, all are stopped and its
    error is raised here.
    """
    preload(training=False)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.launcher").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(prefix="meshfit-") as scratch,
        _loopback_store() as port,
        _relay(emit) as events,
        _signals_restored(),
    ):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=Path(scratch).name,
            rdzv_backend="static",
            rdzv_endpoint=f"{_LOOPBACK}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=_LOOPBACK,
            max_restarts=0,
            monitor_interval=_POLL_S,
            start_method=_start_method(),
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )
        try:
            elastic_launch(config, _run_rank)(_Errand(work, threads, events, Path(scratch)))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            raise _first_failure(error, Path(scratch)) from None
        result: T = pickle.loads((Path(scratch) / "result").read_bytes())
        return result


@dataclass(frozen=True)
class _Errand:
    work: Callable[[World, Emit], object]
    threads: int
    events: Connection
    scratch: Path  # Only this user can read it.


def _run_rank(errand: _Errand) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    os.dup2(2, 1)  # Standard output is the launcher's, and may have to hold JSON alone.
    rank = int(os.environ["RANK"])
    try:
        with process_group() as world:
            torch.set_num_threads(errand.threads)
            result = errand.work(world, errand.events.send if rank == 0 else lambda _: None)
    except BaseException as error:  # torch's checkpoint errors are not Exceptions.
        known = isinstance(error, MeshfitError)
        failure = error if known else RunError(f"Rank {rank} failed: {summary(error)}")
        failure.add_note(traceback.format_exc())
        partial = errand.scratch / f"partial-{rank}"
        partial.write_bytes(pickle.dumps(failure))
        partial.rename(errand.scratch / f"failure-{time.monotonic_ns():020}-{rank}")
        if not known:  # If a peer was killed, let the agent notice that one first.
            time.sleep(10 * _POLL_S)
        os._exit(1)
    if rank == 0:
        (errand.scratch / "result").write_bytes(pickle.dumps(result))


def _first_failure(error: ChildFailedError, scratch: Path) -> BaseException:
    rank, first = error.get_first_failure()
    if first.exitcode == -signal.SIGINT:
        return KeyboardInterrupt()
    reports = sorted(scratch.glob("failure-*"))
    if reports and first.exitcode > 0:
        failure: MeshfitError = pickle.loads(reports[0].read_bytes())
        return failure
    how = first.signal_name() if first.exitcode < 0 else f"exit status {first.exitcode}"
    hint = " The system does that when memory runs out." if how == "SIGKILL" else ""
    return RunError(f"Rank {rank} was ended by {how}.{hint} The same command resumes the run.")


def _die_with_launcher() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _start_method() -> str:
    return "forkserver" if process.device_type() == "cpu" else "spawn"


def _end(server: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        server.kill()
        server.wait(timeout=5)


@contextlib.contextmanager
def _signals_restored() -> Iterator[None]:
    """The agent installs handlers of its own, and leaves them there."""
    handlers = {number: signal.getsignal(number) for number in _AGENT_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _loopback_store() -> Iterator[int]:
    """The rendezvous server, which the agent then shares. Its own would listen everywhere."""
    listener = socket.create_server((_LOOPBACK, 0))
    port: int = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    yield port
    del store


@contextlib.contextmanager
def _relay(emit: Emit) -> Iterator[Connection]:
    """A pipe whose messages a thread hands to `emit`, since the agent needs the main thread."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    over = threading.Event()

    def pump() -> None:
        while not over.is_set() or reader.poll():
            if reader.poll(_POLL_S):
                event = reader.recv()
                with contextlib.suppress(OSError):  # A closed terminal must not stall the run.
                    emit(event)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        over.set()
        thread.join(timeout=5)
        writer.close()
