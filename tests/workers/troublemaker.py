"""An object for a worker to hold, which really crashes and hangs. It imports no torch, so it starts quickly."""

import ctypes
import os
import signal
import subprocess
import time


class Troublemaker:
    def __init__(self, build_s=0):
        time.sleep(build_s)

    def pid(self):
        print("libraries print to standard output", flush=True)
        return os.getpid()

    def variable(self, name):
        return os.environ.get(name)

    def segfault(self):
        ctypes.string_at(0)

    def abort(self):
        print("terminate called after throwing", flush=True)
        os.abort()

    def hang(self):
        ctypes.PyDLL(None).sleep(3600)  # holding the GIL, as a kernel that never returns does

    def get_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def exit(self):
        raise SystemExit(3)

    def throw(self, error):
        raise error

    def compile_badly(self):
        print("fatal error: Python.h: No such file", flush=True)
        raise subprocess.CalledProcessError(1, "gcc")

    def start_compiler(self):
        return subprocess.Popen(["sleep", "3600"]).pid

    def meet(self, number, marks, times=1):
        """Get a signal in the first calls, as from a scheduler. Each call adds a line to `marks`."""
        with marks.open("a") as file:
            file.write("called\n")
        calls = len(marks.read_text().split())
        if calls <= times:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # tests started under nohup ignore it
            os.kill(os.getpid(), number)
        return calls

    def meet_in_compiler(self, marks):
        if not marks.exists():
            marks.touch()
            subprocess.run(["sh", "-c", "kill -TERM $$"], check=True)
        return "compiled"
