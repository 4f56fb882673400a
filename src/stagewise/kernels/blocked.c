/* Products of many fp32 rows with a weight that stays in its compact format.
 *
 * A fast product first copies a block of the weight into the order in which it is read. Here that copy also widens or
 * dequantizes it, which otherwise takes a pass of its own.
 *
 * Each output is summed in one fixed order, so it depends neither on the other rows nor on the number of threads.
 * native.py checks what it assumes: a width that is a multiple of 8 (64 for NF4).
 */

#include "weight.h"

enum { ROWS = 6, PANEL = 16 };       /* input rows and output columns whose sums fill the registers */
enum { DEPTH = 256, COLUMNS = 128 }; /* a block of the weight, which stays in the second cache */

typedef float Block[COLUMNS / PANEL][DEPTH][PANEL];

typedef struct {
    const Weight *weight;
    const float *input;
    float *output;
    int64_t rows, stride;   /* of the input */
    int64_t depth, columns; /* the input's width and the output's */
    int64_t transposes, adds, next;
} Job;

INLINE int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }

INLINE void transpose(__m256 square[8]) {
    __m256 pairs[8], fours[8];
    UNROLL for (int at = 0; at < 8; at += 2) {
        pairs[at] = _mm256_unpacklo_ps(square[at], square[at + 1]);
        pairs[at + 1] = _mm256_unpackhi_ps(square[at], square[at + 1]);
    }
    UNROLL for (int at = 0; at < 8; at += 2) {
        int first = at / 4 * 4 + at % 4 / 2;
        fours[at] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[at + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLL for (int at = 0; at < 4; at++) {
        square[at] = _mm256_permute2f128_ps(fours[at], fours[at + 4], 0x20);
        square[at + 4] = _mm256_permute2f128_ps(fours[at], fours[at + 4], 0x31);
    }
}

/* Fill the block that starts at `step` of the sum and at output `column`. A last panel is filled up with repeats. */
INLINE void pack_in(int format, const Job *job, int64_t step, int64_t column, Block block) {
    const Weight weight = *job->weight;
    int64_t depth = least(DEPTH, job->depth - step), last = job->columns - 1;
    int64_t columns = least(COLUMNS, (last - column) / PANEL * PANEL + PANEL);
    if (!job->transposes) {
        for (int64_t down = 0; down < depth; down++)
            for (int64_t across = 0; across < columns; across += 8)
                _mm256_store_ps(&block[across / PANEL][down][across % PANEL],
                                widen(format, &weight, step + down, least(column + across, last - 7)));
        return;
    }
    for (int64_t across = 0; across < columns; across += 8)
        for (int64_t down = 0; down < depth; down += 8) {
            __m256 square[8];
            UNROLL for (int at = 0; at < 8; at++)
                square[at] = widen(format, &weight, least(column + across + at, last), step + down);
            transpose(square);
            UNROLL for (int at = 0; at < 8; at++)
                _mm256_store_ps(&block[across / PANEL][down + at][across % PANEL], square[at]);
        }
}

static void pack(const Job *job, int64_t step, int64_t column, Block block) {
    switch (job->weight->format) {
    case BF16: pack_in(BF16, job, step, column, block); break;
    case FP16: pack_in(FP16, job, step, column, block); break;
    case INT8: pack_in(INT8, job, step, column, block); break;
    case NF4: pack_in(NF4, job, step, column, block); break;
    }
}

/* Multiply `rows` input rows by one panel, of which the first `columns` count. */
INLINE void multiply(int rows, const Job *job, const float *input, const float *panel, int64_t depth, float *output,
                     int64_t columns, int adds) {
    __m256 sums[ROWS][2] = {0};
    int64_t stride = job->stride, width = job->columns;
    UNROLL for (int row = 0; row < rows; row++) __builtin_prefetch(output + row * width, 1);
    _Pragma("GCC unroll 4") for (int64_t step = 0; step < depth; step++) {
        __m256 left = _mm256_load_ps(panel + step * PANEL), right = _mm256_load_ps(panel + step * PANEL + 8);
        UNROLL for (int row = 0; row < rows; row++) {
            __m256 factor = _mm256_set1_ps(input[row * stride + step]);
            sums[row][0] = _mm256_fmadd_ps(factor, left, sums[row][0]);
            sums[row][1] = _mm256_fmadd_ps(factor, right, sums[row][1]);
        }
    }
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int half = 0; half < 2; half++) {
        float *at = output + row * width + 8 * half;
        if (columns >= PANEL) {
            if (adds)
                sums[row][half] += _mm256_loadu_ps(at);
            _mm256_storeu_ps(at, sums[row][half]);
        } else {
            __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            __m256i counted = _mm256_cmpgt_epi32(_mm256_set1_epi32(columns - 8 * half), lanes);
            if (adds)
                sums[row][half] += _mm256_maskload_ps(at, counted);
            _mm256_maskstore_ps(at, counted, sums[row][half]);
        }
    }
}

static void multiply_rows(const Job *job, int64_t row, int64_t step, int64_t column, const float *panel) {
    const float *input = job->input + row * job->stride + step;
    float *output = job->output + row * job->columns + column;
    int64_t depth = least(DEPTH, job->depth - step), columns = job->columns - column, adds = job->adds || step;
    switch (job->rows - row) {
    case 1: multiply(1, job, input, panel, depth, output, columns, adds); break;
    case 2: multiply(2, job, input, panel, depth, output, columns, adds); break;
    case 3: multiply(3, job, input, panel, depth, output, columns, adds); break;
    case 4: multiply(4, job, input, panel, depth, output, columns, adds); break;
    case 5: multiply(5, job, input, panel, depth, output, columns, adds); break;
    default: multiply(ROWS, job, input, panel, depth, output, columns, adds);
    }
}

/* Ask for one of `parts` shares of the block after this one, so that memory works while this one is multiplied. */
INLINE void prefetch_next(const Job *job, int64_t step, int64_t column, int64_t part, int64_t parts) {
    const Weight *weight = job->weight;
    if ((step += DEPTH) >= job->depth)
        step = 0, column += COLUMNS;
    int64_t top = job->transposes ? column : step, height = job->transposes ? COLUMNS : DEPTH;
    int64_t left = job->transposes ? step : column, size = bytes(weight->format, job->transposes ? DEPTH : COLUMNS);
    for (int64_t row = top + height * part / parts; row < top + height * (part + 1) / parts; row++)
        for (int64_t at = 0; at < size; at += 64)
            __builtin_prefetch(weight->values + bytes(weight->format, row * weight->width + left) + at, 0, 2);
}

/* Take output columns until none is left, so that a thread on a busy core does less. */
static void work(void *argument) {
    Job *job = argument;
    Block block __attribute__((aligned(64)));
    for (int64_t first; (first = __atomic_fetch_add(&job->next, COLUMNS, __ATOMIC_RELAXED)) < job->columns;)
        for (int64_t step = 0; step < job->depth; step += DEPTH) {
            pack(job, step, first, block);
            for (int64_t row = 0; row < job->rows; row += ROWS) {
                prefetch_next(job, step, first, row / ROWS, (job->rows + ROWS - 1) / ROWS);
                for (int64_t column = first; column < least(first + COLUMNS, job->columns); column += PANEL)
                    multiply_rows(job, row, step, column, block[(column - first) / PANEL][0]);
            }
        }
}

/* Write `input @ weight` to the output, or with `transposes` `input @ weight.T`. With `adds`, add it. */
void blocked(const Weight *weight, const float *input, float *output, int rows, int stride, int transposes, int adds,
             int threads) {
    int64_t depth = transposes ? weight->width : weight->height, columns = transposes ? weight->height : weight->width;
    share(work, &(Job){weight, input, output, rows, stride, depth, columns, transposes, adds, 0}, threads);
}
