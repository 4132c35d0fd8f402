"""Stands in for any module that nvcc would build. Its Python wrapper still allocates, so memory use is the real one."""

from stand_in.work import launch


class IdleModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, operator):
        if operator.startswith("__"):
            raise AttributeError(operator)
        return lambda *_, **__: self._call(operator)

    __getitem__ = __getattr__

    def __call__(self, *_, **__):
        """A CuTe-DSL kernel that FlashInfer would keep in a module of its own."""
        launch(self._name)

    def _call(self, operator):
        """Queries are told from kernels by their names."""
        name = f"{self._name}.{operator}"
        if operator == "init":
            return IdleModule(name)
        if "size" in operator:
            return 0
        if "valid" in operator or "tactics" in operator:
            return []
        launch(name)
        return None
