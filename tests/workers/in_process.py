"""A worker without a process, for tests that need a real meter and no isolation. Each process imports torch anew."""

import pickle

from moe_autotune.measure.trial import WorkerError
from moe_autotune.workers.worker_main import classify


class InProcessWorker:
    """As a real one, it pickles what passes, and builds its object again after a fault."""

    def __init__(self, build, unset=()):
        self._build, self._target = build, None

    def start(self):
        if self._target is None:
            self._target = self._attempt(_copy(self._build))

    def call(self, method, *args, limit_s=None):
        self.start()
        return _copy(self._attempt(getattr(self._target, method), *_copy(args)))

    def close(self):
        self._target = None

    def _attempt(self, function, *args):
        try:
            return function(*args)
        except Exception as error:
            self.close()
            raise WorkerError(*classify(error)) from None


def _copy(value):
    return pickle.loads(pickle.dumps(value))
