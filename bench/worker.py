"""Calls in another process, of any interpreter, so that first calls, peak memory and crashes are its own.

A function is sent by name, so the worker imports its module. Results should be plain data or NumPy arrays.
"""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Seconds between two looks at the clock, and that a process gets to end. One stuck in a driver never does.
POLL, GRACE = 0.1, 5.0


class WorkerError(Exception):
    """A call raised an exception, or ended its process with `returncode`."""

    def __init__(self, message, returncode=None):
        super().__init__(message)
        self.returncode = returncode


class Worker:
    """A process that starts at the first call. It is replaced after a failure, which may corrupt it."""

    def __init__(self, python=sys.executable, environment=None):
        self.python, self.environment, self._process = python, environment or {}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def call(self, function, *arguments):
        [result] = self.stream(function, *arguments)
        return result

    def stream(self, function, *arguments, is_late=lambda: False):
        """What the function yields, as it comes, or what it returns. Raises TimeoutError once `is_late()`."""
        if not self._process:
            self._start()
        try:
            self._connection.send((function, arguments))
            while (message := self._receive(is_late))[0] == "result":
                yield message[1]
            if message[0] == "error":
                raise WorkerError(message[1])
        except TimeoutError:
            self._kill()
            raise
        except (EOFError, OSError):
            code = self.close()
            reason = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
            raise WorkerError(f"the process ended: {reason}", code) from None
        except BaseException:
            self._kill()
            raise

    def close(self):
        """End the process, and give its return code."""
        process, self._process = self._process, None
        if not process:
            return None
        self._connection.close()
        with process.stdin:
            for _ in range(2):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(GRACE)
                process.kill()

    def _kill(self):
        if self._process:
            self._process.kill()
        self.close()

    def _start(self):
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [self.python, "-m", "bench.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env=os.environ | self.environment,
            )

    def _receive(self, is_late):
        while not self._connection.poll(POLL):
            if is_late():
                raise TimeoutError
        return self._connection.recv()


def in_own_process(function, *arguments, python=sys.executable):
    with Worker(python) as worker:
        return worker.call(function, *arguments)


def end_with_parent():
    """Standard input closes when the parent dies, even by SIGKILL. An orphan would hold on to the card."""
    os.read(0, 1)
    os._exit(1)


def serve(connection):
    os.set_inheritable(connection.fileno(), False)  # A child that held it open would hide a crash.
    threading.Thread(target=end_with_parent, daemon=True).start()
    while True:
        try:
            try:
                function, arguments = connection.recv()
            except EOFError:
                return
            results = function(*arguments)
            for result in results if inspect.isgenerator(results) else [results]:
                connection.send(("result", result))
            connection.send(("done", None))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", f"{type(error).__name__}: {error}".splitlines()[0][:200]))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
