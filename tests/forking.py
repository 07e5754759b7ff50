"""Real processes that skip Python's start-up. A server imports the libraries once, and forks one for each."""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import clock
import numpy as np
import torch

multiprocessing.set_forkserver_preload(["preloaded"])


class Forked:
    """Calls `work` in a session of its own, and appends its output to `log`. It is handled like a `Popen`.

    With `method="fork"`, this process is its parent, and must not have trained.
    """

    def __init__(self, work, env, log, method="forkserver"):
        started, theirs = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context(method).Process(
            target=_main, args=(work, env, log, theirs)
        )
        self._process.start()
        self.pid = self._process.pid
        theirs.close()
        with started:
            started.recv()  # only now can its process group be signalled

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(work, env, log, started):
    """Undoes what a fork has from the server, and a new interpreter would not have."""
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    if command := env.get("TEST_COMMAND"):  # the system shows others only the environment of the server
        with open(f"{command}.sessions", "a") as sessions:
            print(os.getpid(), file=sessions)
    redirect(os.open(os.devnull, os.O_RDONLY), 0)
    redirect(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1, 2)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    clock.follow()
    atexit._clear()
    with started:
        started.send(None)
    try:
        work()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1) from None
    finally:
        atexit._run_exitfuncs()


def redirect(descriptor, *targets):
    for target in targets:
        os.dup2(descriptor, target)
    if descriptor not in targets:
        os.close(descriptor)


def as_python(arguments, before=()):
    """What `python ARGUMENTS` does, for a script, `-m` or `-c`. The functions `before` are called first."""
    for function in before:
        function()
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")
