"""`vllm_release.py VERSION` replaces this environment's vLLM, and those of its pins that shape a server's start."""

import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

# Each package, with the requirements of it that are followed.
_FOLLOWED = {"vllm": ("torch", "torchvision", "flashinfer-python", "compressed-tensors"), "torch": ("triton",)}


def install(requirement):
    options = "--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile"
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement]).returncode:
        sys.exit(f"pip could not install {requirement}.")
    for pin in _unmet_pins(Requirement(requirement).name):
        install(pin)


def _unmet_pins(name):
    requirements = map(Requirement, metadata.requires(name) or ())
    followed = [each for each in requirements if each.name in _FOLLOWED.get(name, ())]
    unmet = {each.name: each for each in followed if metadata.version(each.name) not in each.specifier}
    if "torch" not in unmet:  # ours was built for this torch too
        unmet.pop("torchvision", None)
    # Only === keeps pip from taking a variant, such as torch's +cpu.
    return [f"{each.name}{each.specifier}".replace("==", "===") for each in unmet.values()]


if __name__ == "__main__":
    install(f"vllm=={sys.argv[1]}")
