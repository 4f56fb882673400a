/* What the kernels share: reading a weight in its compact format, and running on torch's threads. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

enum { BF16, FP16, INT8, NF4, FP32 };

typedef struct {
    int64_t format, height, width;
    const char *values;
    const float *scales; /* one for each row in INT8, and for each 64 entries in NF4 */
    const float *levels; /* the 16 values of NF4 */
    int64_t rounding;    /* BF16, FP16 or FP32: the type that NF4's values are rounded to */
} Weight;

INLINE int64_t bytes(int format, int64_t entries) {
    return format == NF4 ? entries / 2 : format == INT8 ? entries : format == FP32 ? 4 * entries : 2 * entries;
}

/* Round finite values to the nearest of a narrower type, and a tie to the even one. */
INLINE __m256 rounded(__m256 values, int format) {
    if (format == FP32)
        return values;
    if (format == FP16)
        return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    __v8su bits = (__v8su)values;
    return (__m256)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

/* Return the eight entries from `column` on. */
INLINE __m256 widen(int format, const Weight *weight, int64_t row, int64_t column) {
    int64_t entry = row * weight->width + column;
    const void *at = weight->values + bytes(format, entry);
    if (format == FP32)
        return _mm256_loadu_ps(at);
    if (format == FP16)
        return _mm256_cvtph_ps(_mm_loadu_si128(at));
    if (format == BF16)
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(at)), 16));
    if (format == INT8)
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at))) * weight->scales[row];
    /* A byte's high half comes first. The lowest three bits of a code choose within one half of the levels. */
    __m256i codes = _mm256_srlv_epi32(_mm256_broadcastd_epi32(_mm_loadu_si32(at)),
                                      _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24));
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(weight->levels), codes);
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(weight->levels + 8), codes);
    __m256 levels = _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
    return rounded(levels * weight->scales[entry >> 6], weight->rounding);
}

/* OpenMP's GOMP_parallel, as torch has loaded it. A second pool of threads would fight torch's for the cores.
 * It is weak, so that all files share one. */
__attribute__((weak)) void (*parallel)(void (*)(void *), void *, unsigned, unsigned);

static void share(void (*function)(void *), void *argument, int threads) {
    if (threads > 1)
        parallel(function, argument, threads, 0);
    else
        function(argument);
}
