"""What `tune` asks the installed engine before it times anything: which kernel a value of its flag gives."""

from dataclasses import dataclass

from moe_autotune.engines.layer.space import LayerSpace


@dataclass(frozen=True, kw_only=True)
class Question:
    space: LayerSpace  # its kernel is the flag's value, unless its setup leaves the choice to the engine
    is_expected: bool  # whether our rules say that the server takes this value
    arguments: tuple[str, ...] = ()  # of the serve command, if that is what gives this value


@dataclass(frozen=True, kw_only=True)
class Answer:
    """With nothing in it, the engine cannot tell, and our rules stand."""

    kernel: str = ""  # as the engine's kernel flag calls it; empty for a class that we do not know
    kernel_class: str = ""
    refusal: str = ""  # why it builds none
    doubt: str = ""  # why it could not be asked
