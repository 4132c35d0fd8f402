"""`vllm_release.py VERSION FOLDER` installs a vLLM release into the folder, to go in front of this environment.

With it go those of its pins that shape a server's start, where they differ from what is installed.
"""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# Each package, with the requirements of it that are followed.
_FOLLOWED = {"vllm": ("torch", "torchvision", "flashinfer-python", "compressed-tensors"), "torch": ("triton",)}


def install(requirement, folder):
    options = "--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile", "--upgrade"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", folder, requirement], check=True)
    name = Requirement(requirement).name
    for pin in _differing_pins(name, folder):
        install(pin, folder)


def _differing_pins(name, folder):
    (distribution,) = metadata.distributions(name=name, path=[str(folder)])
    followed = [each for each in map(Requirement, distribution.requires or ()) if each.name in _FOLLOWED.get(name, ())]
    differing = {each.name: each for each in followed if metadata.version(each.name) not in each.specifier}
    if "torch" not in differing:  # ours was built for this torch too
        differing.pop("torchvision", None)
    # Only === keeps pip from taking a variant, such as torch's +cpu.
    return [f"{each.name}{each.specifier}".replace("==", "===") for each in differing.values()]


def main(version, folder):
    draft = folder.with_name(f"{folder.name}.draft")  # so that make never takes a failed install for a finished one
    shutil.rmtree(draft, ignore_errors=True)
    try:
        install(f"vllm=={version}", draft)
    except subprocess.CalledProcessError as error:
        sys.exit(f"pip could not install {error.cmd[-1]}, which vLLM {version} needs.")
    draft.rename(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
