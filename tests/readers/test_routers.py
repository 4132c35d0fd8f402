import pytest

from moe_autotune.readers.models.routers import find_router
from moe_autotune.server.model import Router


@pytest.mark.parametrize(
    ("config", "router"),
    [
        ({"model_type": "qwen3_moe"}, Router.OTHER),
        ({"model_type": "qwen3_moe", "norm_topk_prob": True}, Router.SOFTMAX),
        ({"model_type": "mixtral"}, Router.SOFTMAX),
    ],
)
def test_a_config_that_does_not_say_whether_it_normalizes_has_its_familys_default(config, router):
    assert find_router(config) is router
