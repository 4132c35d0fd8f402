// A grouped bf16 GEMM that reads weights where they lie: out[r, n] = sum over k of rows[r, k] * weight[expert(r), n, k].
//
// A library GEMM first repacks its weights, which at a few rows per expert costs more than the product itself.
// Here both operands are contiguous along k, so a tile of dot products needs no packing.
#include <stdint.h>
#include <string.h>
#ifdef __AVX512F__
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 6, TILE_COLUMNS = 4 };  // 24 sums in 32 registers
#elif defined(__AVX2__)
enum { LANES = 8, TILE_ROWS = 2, TILE_COLUMNS = 4 };
#else
enum { LANES = 4, TILE_ROWS = 2, TILE_COLUMNS = 4 };
#endif
enum { STEP = 2 * LANES, TASK_COLUMNS = 256, L2_ROWS = 192 };

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef uint16_t bf16;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t pairs __attribute__((vector_size(4 * LANES)));  // two bf16 values in each lane
typedef float float4 __attribute__((vector_size(16)));
typedef uint32_t uint4 __attribute__((vector_size(16)));

INLINE pairs load(const bf16 *from) {
    pairs values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE floats add_products(floats sums, pairs a, pairs b) {
#ifdef __AVX512BF16__
    return (floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
#else
    sums += (floats)(a << 16) * (floats)(b << 16);
    return sums + (floats)(a & 0xffff0000) * (floats)(b & 0xffff0000);
#endif
}

// The total of each of four vectors.
INLINE float4 totals(const floats sums[TILE_COLUMNS]) {
#ifdef __AVX512F__
    __m512 ab = _mm512_unpacklo_ps(sums[0], sums[1]) + _mm512_unpackhi_ps(sums[0], sums[1]);
    __m512 cd = _mm512_unpacklo_ps(sums[2], sums[3]) + _mm512_unpackhi_ps(sums[2], sums[3]);
    __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    all += _mm512_shuffle_f32x4(all, all, 0x4e);
    return _mm512_castps512_ps128(all + _mm512_shuffle_f32x4(all, all, 0xb1));
#else
    float4 result = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++)
        result += (float4){sums[0][lane], sums[1][lane], sums[2][lane], sums[3][lane]};
    return result;
#endif
}

INLINE void store(bf16 *out, float4 values) {
    uint4 bits = (uint4)values;
    bits = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;  // to nearest, ties to even
    UNROLL for (int column = 0; column < TILE_COLUMNS; column++) out[column] = bits[column];
}

INLINE void tile(const int count, const bf16 *rows, int64_t row_stride, const bf16 *weight, int64_t depth, bf16 *out,
                 int64_t width) {
    floats sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (int64_t k = 0; k < depth; k += STEP) {
        pairs columns[TILE_COLUMNS];
        UNROLL for (int column = 0; column < TILE_COLUMNS; column++) {
            columns[column] = load(weight + column * depth + k);
            // The next tile's weights, in address order and into L1. A prefetch past the end cannot fault.
            __builtin_prefetch(weight + TILE_COLUMNS * (depth + k) + column * STEP, 0, 3);
        }
        UNROLL for (int row = 0; row < count; row++) {
            pairs values = load(rows + row * row_stride + k);
            UNROLL for (int column = 0; column < TILE_COLUMNS; column++)
                sums[row][column] = add_products(sums[row][column], values, columns[column]);
        }
    }
    UNROLL for (int row = 0; row < count; row++) store(out + row * width, totals(sums[row]));
}

static void strip(int64_t count, const bf16 *rows, int64_t row_stride, const bf16 *weight, int64_t depth, bf16 *out,
                  int64_t width) {
    int64_t row = 0;
    // Each size is a constant, so that the tile's sums stay in registers.
    UNROLL for (int size = TILE_ROWS; size > 0; size--)
        for (; count - row >= size; row += size)
            tile(size, rows + row * row_stride, row_stride, weight, depth, out + row * width, width);
}

// Expert e owns rows starts[e] to starts[e + 1]. depth must be a multiple of 32, and width of 4.
// Each task writes its own columns of one expert's rows, so threads share no output.
void grouped_gemm(const bf16 *rows, int64_t row_stride, const bf16 *weight, bf16 *out, const int64_t *starts,
                  int64_t experts, int64_t width, int64_t depth, int64_t threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t expert = 0; expert < experts; expert++)
        for (int64_t first = 0; first < width; first += TASK_COLUMNS)
            for (int64_t row = starts[expert]; row < starts[expert + 1]; row += L2_ROWS) {
                int64_t count = starts[expert + 1] - row < L2_ROWS ? starts[expert + 1] - row : L2_ROWS;
                for (int64_t column = first; column < first + TASK_COLUMNS && column < width; column += TILE_COLUMNS)
                    strip(count, rows + row * row_stride, row_stride, weight + (expert * width + column) * depth, depth,
                          out + row * width + column, width);
            }
}
