"""Prints the oldest release that we allow of each light package, for `make test-lower-bounds`."""

from moe_autotune.core.requirements import OLDEST

# Too large to install twice. Triton has `make test-oldest-triton`.
HEAVY = ("torch", "triton", "ray")


def lowest_releases():
    return {name: version for name, version in OLDEST.items() if name not in HEAVY}


if __name__ == "__main__":
    print("\n".join(f"{name}=={version}" for name, version in lowest_releases().items()))
