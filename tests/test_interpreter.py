import pytest
import torch
import triton
import triton.language as tl

from tests.interpreter import interpreted, repair_interpreter

pytestmark = interpreted


@triton.jit
def _multiply_add(left, right, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    values = tl.load(left + places)
    tl.store(out + places, (values * tl.load(right + places) + values).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16), (torch.float32, torch.float8_e4m3fn)],
)
def test_narrow_arithmetic_and_casts_match_torch_bit_for_bit(source, target):
    repair_interpreter()
    left, right = (12 * torch.randn(2, 4096, generator=torch.Generator().manual_seed(0))).to(source)
    out = torch.empty(4096, dtype=target)
    _multiply_add[(1,)](left, right, out, 4096)
    expected = left * right + left
    if target is torch.float8_e4m3fn:
        assert expected.abs().max() > 448
        expected = expected.clamp(-448, 448)
    assert torch.equal(out.float(), expected.to(target).float())
