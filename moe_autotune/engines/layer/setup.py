"""What an engine's layer depends on beyond its problem: the checkpoint's form, and the server's settings."""

from dataclasses import dataclass

from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS


@dataclass(frozen=True, kw_only=True)
class ServerSetup:
    """The defaults describe the usual checkpoint of a precision, served on one GPU with the kernel named."""

    engine_picks: bool = False  # whether the serve command leaves the choice of kernel to the engine
    expected_class: str = ""  # what the plan says that it then picks

    method: str = ""  # the checkpoint's, as `server.checkpoint` names them
    weights_only: bool = False
    has_zero_points: bool = False
    has_dynamic_inputs: bool = False
    family: str = ""
    router: str = "softmax"  # the name of a `server.model.Router`, in lower case

    # These take part in the engine's choice of a class. The layer then runs without sending any token.
    dp_size: int = 1
    pcp_size: int = 1
    sp_size: int = 1
    all2all: str = "allgather_reducescatter"
    has_eplb: bool = False
    has_lora: bool = False
    input_quantization: str | None = None

    batch_limit: int = DEFAULT_TUNE_MAX_NUM_TOKENS
    has_graphs: bool = True
    startup_tuned_tokens: int = MAX_TOKENS  # how far the server runs FlashInfer's tuner as it starts
    variables: tuple[tuple[str, str], ...] = ()
    files_digest: str = ""  # of the tables and exports that those variables name
