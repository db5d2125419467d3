"""Runs a program with the stand-in for libamdhip64, and serves the HIP calls of each of its processes."""

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rooflab.errors import RooflabError, machine_error
from rooflab.frontends.hip.api import CALLS, ErrorCode, HipError, Lacking
from rooflab.frontends.hip.buffers import SharedFile
from rooflab.frontends.hip.calls import (  # noqa: F401  (they fill CALLS)
    code,
    compiling,
    device,
    graphs,
    kernels,
    memory,
    streams,
)
from rooflab.frontends.hip.host import BadAddress, HipCall, Host, Order
from rooflab.frontends.hip.runtime import Ended, Runtime, Session
from rooflab.verdict import Entry

# A program that makes no call for this long may be polling memory for a kernel's result, so its work is run.
_IDLE_S, _POLL_S = 1.0, 0.02
_NAMES = {"check_query": "hipGetDeviceProperties", "attribute": "hipDeviceGetAttribute"}


class Ending(NamedTuple):
    """`status` is None if the server ended the program. `runtimes` has one for each process that made a call."""

    status: int | None
    runtimes: list[Runtime]


def _attempt(runtime: Runtime, name: str, work: Callable[[], int | None]) -> int:
    """What the call returns. An error goes in the account too, since a program may not look at it."""
    try:
        return work() or 0
    except HipError as error:
        if error.code != ErrorCode.LaunchFailure:  # That has a finding.
            runtime.tell_once(Entry("process", "named", f"{name} returned {error}"))
        code = error.code
    except Lacking as error:
        runtime.tell_once(Entry("launch", "unchecked", f"{error} is not emulated", "report it to rooflab"))
        code = ErrorCode.NotSupported
    except BadAddress as error:
        runtime.tell(Entry("script", "failed", f"{name} was to {error}, which the program does not have"))
        raise Ended from None
    except ConnectionError:
        code = ErrorCode.InvalidHandle
    except Ended:
        raise
    except Exception as error:
        if fault := machine_error(error):
            raise fault from None
        cause = str(error) if isinstance(error, RooflabError) else f"rooflab failed: {type(error).__name__}: {error}"
        runtime.tell(Entry("launch", "unchecked", f"{name}: {cause}", "report it to rooflab"))
        raise Ended from None
    finally:
        sys.stdout.flush()
    runtime.thread.last_error = code
    return code


def serve(runtime: Runtime, call: HipCall) -> int:
    def work() -> int | None:
        if call.name not in CALLS:
            raise Lacking(call.name)
        return CALLS[call.name](runtime, call.words)

    runtime.thread = runtime.threads[call.thread]
    return _attempt(runtime, _NAMES.get(call.name, call.name), work)


def finish(runtime: Runtime) -> None:
    while runtime.queues.has_work:
        _attempt(runtime, "work on a stream", runtime.queues.run)


def run_program(command: Sequence[str], libraries: Path, scratch: Path, session: Session) -> Ending:
    """`libraries` is the folder with the stand-in. The caller must see to it that no process outlives this one."""
    file, runtimes, address = SharedFile(), list[Runtime](), scratch / f"{os.getpid()}"
    variables = {"ROOFLAB_HIP_SOCKET": str(address), "ROOFLAB_HIP_MEMORY": file.path}
    # It is preloaded, since a program's own search path may lead to a real one first.
    for name, value in (("LD_LIBRARY_PATH", str(libraries)), ("LD_PRELOAD", "libamdhip64.so")):
        variables[name] = ":".join(filter(None, [value, os.environ.get(name)]))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, selectors.DefaultSelector() as selector:
        listener.bind(str(address))
        listener.listen()
        selector.register(listener, selectors.EVENT_READ)
        program = subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        last_call = time.monotonic()
        try:
            while (ready := selector.select(_POLL_S)) or program.poll() is None or len(selector.get_map()) > 1:
                for key, _ in ready:
                    if (runtime := key.data) is None:
                        runtimes.append(runtime := Runtime(session, Host(listener.accept()[0]), file))
                        selector.register(runtime.host.connection, selectors.EVENT_READ, runtime)
                    elif call := runtime.host.next_call():
                        result = serve(runtime, call)
                        with contextlib.suppress(ConnectionError):
                            runtime.host.reply(Order.RETURN, result)
                    else:
                        selector.unregister(runtime.host.connection)
                        finish(runtime)
                        runtime.host.close()
                    last_call = time.monotonic()
                for runtime in runtimes if time.monotonic() - last_call > _IDLE_S else ():
                    finish(runtime)
        except Ended:
            program.kill()
            program.wait()
            return Ending(None, runtimes)
    return Ending(program.returncode, runtimes)
