import importlib.metadata
import os

import pytest
from packaging.version import Version

from tests.lower_bounds import lowest_releases


@pytest.mark.parametrize(("name", "lowest"), lowest_releases().items())
def test_the_packages_under_test_are_those_that_we_declare(name, lowest):
    installed = Version(importlib.metadata.version(name))
    if os.environ.get("TEST_LOWER_BOUNDS"):
        assert installed == Version(lowest)
    else:
        assert installed >= Version(lowest)
