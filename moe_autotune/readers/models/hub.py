"""A model's config files from the Hugging Face Hub. Never weights, and never code."""

from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.requirements import require

CONFIG_FILE, QUANTIZATION_FILE = "config.json", "hf_quant_config.json"


def fetch_configs(hub_id: str, revision: str | None) -> tuple[Path, Path | None, tuple[str, ...]]:
    """The config, its quantization file if there is one, and notes. Both come through the hub's own cache."""
    instead = "Or give the path of its config.json."
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            f"{hub_id} is not a file or a preset. To read it from the hub, run `pip install huggingface_hub`. {instead}"
        ) from None
    require("huggingface_hub")

    config = None
    try:
        config = Path(hf_hub_download(hub_id, CONFIG_FILE, revision=revision))
        return config, Path(hf_hub_download(hub_id, QUANTIZATION_FILE, revision=revision)), ()
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such model. Check the name, or set HF_TOKEN if it is private"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}. Check --revision"
    except errors.LocalEntryNotFoundError:
        if config:
            doubt = f"The hub is out of reach, so {QUANTIZATION_FILE} may be missing. Check the precision."
            return config, None, (doubt,)
        reason = "this machine is offline or the hub is out of reach, and the model is not in the local cache"
    except errors.EntryNotFoundError:
        if config:
            return config, None, ()
        reason = f"it has no {CONFIG_FILE}"
    except Exception as error:  # the hub's HTTP client, and so its errors, changes between releases
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    raise InputError(f"{hub_id} is not a file or a preset, and cannot be read from the hub: {reason}. {instead}")
