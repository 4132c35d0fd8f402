"""The layouts and tactics of Hopper's kernels for bf16 inputs and FP4 weights.

They follow moe_gemm_mixed_utils.cu, cutlass_heuristic.cpp and the binding's `isProfileShapeSupported`.
"""

import functools

import torch

# In a word of eight values: each field's mask, and how far the interleaving kernel shifts it to the left.
_FIELDS = (
    *((0x80, 24), (0x70, 18), (0x8, 12), (0x7, 6)),
    *((0x8000, 13), (0x7000, 7), (0x800, 1), (0x700, -5)),
    *((0x800000, 2), (0x700000, -4), (0x80000, -10), (0x70000, -16)),
    *((0x80000000, -1), (0x10000000, 1), (0x60000000, -3), (0x8000000, -13), (0x1000000, -11), (0x6000000, -15)),
)
_TILES = """
    64x16x128 64x16x256 64x16x512 64x32x128 64x32x256 64x32x512 64x64x128 64x64x256 64x64x512
    64x128x128 64x128x256 64x128x512 128x16x128 128x16x256 128x16x512 128x32x128 128x32x256 128x32x512
    128x64x128 128x64x256 128x64x512 128x128x128 128x128x256 128x128x512 128x256x128 128x256x256
    256x128x128 256x128x256 256x256x128
"""
_CLUSTERS = 4


def fits(position, gemm_n, gemm_k):
    """Whether that entry of a GEMM's list can run the shape."""
    m, n, k = map(int, _TILES.split()[position // _CLUSTERS].split("x"))
    if gemm_k < k or gemm_k % k or gemm_n < n or gemm_n % m:
        return False
    return not ((k == 256 and (m, n) in ((128, 256), (256, 128))) or (k == 512 and n >= 128))


def interleave_weights(weights):
    """uint8 [e, N, K/2]."""
    sources, targets = _byte_places(*weights.shape[1:])
    out = torch.empty_like(weights)
    for matrix, result in zip(weights, out, strict=True):
        words = _words(matrix.flatten()[sources])
        result.view(-1)[targets] = _bytes(sum(_shifted(words & mask, shift) for mask, shift in _FIELDS))
    return out


def plain_weights(matrix):
    """One expert's [N, K/2], as it was before it was interleaved."""
    sources, targets = _byte_places(*matrix.shape)
    words = _words(matrix.flatten()[targets])
    out = torch.empty_like(matrix)
    out.view(-1)[sources] = _bytes(sum(_shifted(words, -shift) & mask for mask, shift in _FIELDS))
    return out


def plain_scales(folded):
    """One expert's [N/64, K/128, 16, 16] as [N, K/32]. A line of 16 bytes holds four scales of every 16th row."""
    row = torch.arange(64 * folded.shape[0])[:, None]
    group = torch.arange(4 * folded.shape[1])
    return folded[row // 64, group // 4, row % 16, row % 64 // 16 * 4 + group % 4]


@functools.lru_cache(4)
def _byte_places(rows, width):
    """For each of the kernel's threads: the four bytes that it reads, and the four that it writes."""
    block, partition, lane = torch.cartesian_prod(*map(torch.arange, (rows // 2, width // 32, 16))).T
    row = block // 8 * 16 + block % 8
    mma = lane // 4
    source = row * width + partition * 32 + mma * 8 + lane % 4
    target = (row + mma % 2 * 8) * width + partition * 32 + lane // 8 * 16 + lane % 4 * 4
    return source[:, None] + torch.tensor([0, 8 * width, 4, 8 * width + 4]), target[:, None] + torch.arange(4)


def _shifted(words, shift):
    return words << shift if shift > 0 else words >> -shift


def _words(quads):
    return (quads.long() << torch.arange(0, 32, 8)).sum(1)


def _bytes(words):
    return (words[:, None] >> torch.arange(0, 32, 8) & 255).to(torch.uint8)
