"""SGLang's server settings import libraries for multimodal models, which no MoE layer uses."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

_ABSENT = ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "sentencepiece")
# Its MoE layer also imports every quantization method, and its scheduler.
_UNUSED = ("gguf", "sgl_kernel.quantization", "sglang.srt.batch_overlap.two_batch_overlap")


def attach(_sglang):
    importlib.import_module("transformers.models.auto.processing_auto")  # which must first find that they are absent
    for name in (*_ABSENT, *_UNUSED):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
