"""As `python -m`, but the module cannot run code that comes with a model. It imports nothing of ours.

Some benchmark clients load the tokenizer with `trust_remote_code=True`, and have no flag against that.
"""

import runpy
import sys
from typing import Any, NoReturn


def distrust_models() -> None:
    """Transformers then takes its own tokenizer, as it does for a server without --trust-remote-code."""
    import transformers
    from transformers import dynamic_module_utils

    load = transformers.AutoTokenizer.from_pretrained

    def load_distrusting(*args: Any, **kwargs: Any) -> Any:
        return load(*args, **{**kwargs, "trust_remote_code": False})

    transformers.AutoTokenizer.from_pretrained = staticmethod(load_distrusting)
    # All of a model's code is imported here, so a client that loads more than its tokenizer runs none either.
    dynamic_module_utils.get_class_in_module = _refuse


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    sys.exit("The client needs code that comes with the model. If you trust its files, add --trust-remote-code.")


if __name__ == "__main__":
    distrust_models()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
