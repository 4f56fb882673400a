/* The work of a decode step, on a few fp32 rows: products with weights that stay in their compact formats and are
 * widened only in registers, RMSNorm, and attention.
 *
 * Each output is summed in one fixed order, so it depends neither on the other rows nor on the number of threads.
 * native.py and fused.py check what it assumes: AVX2, and a width that is a multiple of 8 (64 for NF4).
 */

#include "weight.h"

enum { TILE = 4, ROWS = 3 };      /* weight rows and input rows whose sums fill the registers */
enum { CHUNK_ENTRIES = 1 << 15 }; /* what a thread takes at a time */
enum { AHEAD = 2 * TILE };        /* weight rows that are prefetched */

typedef struct {
    const Weight *weight;
    const float *input;
    float *output;
    int64_t rows, adds, next; /* with `adds`, the product is added to the output */
} Job;

INLINE void prefetch(int format, const Weight *weight, int64_t first, int64_t entry) {
    __builtin_prefetch(weight->values + bytes(format, (first + AHEAD) * weight->width + entry));
}

/* Multiply `rows` input rows by the TILE weight rows from `first` on. `stride` is the output's width. */
INLINE void multiply(int format, int rows, const Weight *weight, int64_t first, const float *input, float *output,
                     int64_t stride, int adds) {
    __m256 sums[ROWS][TILE] = {0};
    for (int64_t column = 0; column < weight->width; column += 8) {
        if (format != FP32)
            prefetch(format, weight, first, TILE * column);
        __m256 inputs[ROWS];
        UNROLL for (int row = 0; row < rows; row++) inputs[row] = _mm256_loadu_ps(input + row * weight->width + column);
        UNROLL for (int part = 0; part < TILE; part++) {
            __m256 entries = widen(format, weight, first + part, column);
            UNROLL for (int row = 0; row < rows; row++)
                sums[row][part] = _mm256_fmadd_ps(entries, inputs[row], sums[row][part]);
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        __m256 *own = sums[row], all = _mm256_hadd_ps(_mm256_hadd_ps(own[0], own[1]), _mm256_hadd_ps(own[2], own[3]));
        __m128 total = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
        if (adds)
            total += _mm_loadu_ps(output + row * stride);
        _mm_storeu_ps(output + row * stride, total);
    }
}

INLINE void multiply_rows(int format, const Job *job, const Weight *weight, int64_t first, float *output) {
    int64_t stride = job->weight->height;
    for (int64_t row = 0; row < job->rows; row += ROWS) {
        const float *input = job->input + row * weight->width;
        if (job->rows - row >= 3)
            multiply(format, 3, weight, first, input, output + row * stride, stride, job->adds);
        else if (job->rows - row == 2)
            multiply(format, 2, weight, first, input, output + row * stride, stride, job->adds);
        else
            multiply(format, 1, weight, first, input, output + row * stride, stride, job->adds);
    }
}

/* Take chunks of weight rows until none is left, so that a thread on a busy core does less. */
INLINE void work_in(int format, Job *job) {
    const Weight weight = *job->weight;
    int64_t chunk = TILE * (1 + CHUNK_ENTRIES / TILE / weight.width), start;
    float widened[TILE * (format == FP32 ? 8 : weight.width)] __attribute__((aligned(32)));
    const Weight tile = {FP32, TILE, weight.width, (const char *)widened};
    while ((start = __atomic_fetch_add(&job->next, chunk, __ATOMIC_RELAXED)) < weight.height) {
        for (int64_t at = start; at < start + chunk && at < weight.height; at += TILE) {
            int64_t first = at + TILE > weight.height ? weight.height - TILE : at; /* the last tile may overlap */
            if (job->rows <= ROWS || format == FP32) {
                multiply_rows(format, job, &weight, first, job->output + first);
                continue;
            }
            for (int64_t column = 0; column < weight.width; column += 8) {
                prefetch(format, &weight, first, TILE * column);
                UNROLL for (int part = 0; part < TILE; part++)
                    _mm256_store_ps(widened + part * weight.width + column,
                                    widen(format, &weight, first + part, column));
            }
            multiply_rows(FP32, job, &tile, 0, job->output + first);
        }
    }
}

static void work(void *argument) {
    Job *job = argument;
    switch (job->weight->format) {
    case BF16: work_in(BF16, job); break;
    case FP16: work_in(FP16, job); break;
    case INT8: work_in(INT8, job); break;
    case NF4: work_in(NF4, job); break;
    case FP32: work_in(FP32, job); break;
    }
}

void project(const Weight *weight, const float *input, float *output, int rows, int threads) {
    share(work, &(Job){weight, input, output, rows, 0, 0}, threads);
}

/* Add LoRA's term to what `project` gave. The rank must be a multiple of 8, and the weight's height one of TILE. */
void add_lora(const Weight *weight, const float *input, float *output, int rows, const char *down, const char *up,
              int rank, float scale) {
    float low_rank[rows * rank];
    work(&(Job){&(Weight){FP32, rank, weight->width, down}, input, low_rank, rows, 0, 0});
    for (int entry = 0; entry < rows * rank; entry++)
        low_rank[entry] *= scale;
    work(&(Job){&(Weight){FP32, weight->height, rank, up}, low_rank, output, rows, 1, 0});
}

INLINE float total_of(__m256 parts) {
    return ((parts[0] + parts[1]) + (parts[2] + parts[3])) + ((parts[4] + parts[5]) + (parts[6] + parts[7]));
}

/* RMSNorm with the factors `offset + weight`. The width must be a multiple of 8. */
void normalize(const float *input, const float *weight, float *output, int rows, int width, float offset, float eps) {
    for (int row = 0; row < rows; row++, input += width, output += width) {
        __m256 squares = {0};
        for (int column = 0; column < width; column += 8)
            squares += _mm256_loadu_ps(input + column) * _mm256_loadu_ps(input + column);
        float factor = 1 / sqrtf(total_of(squares) / width + eps);
        for (int column = 0; column < width; column += 8)
            _mm256_storeu_ps(output + column,
                             _mm256_loadu_ps(input + column) * factor * (_mm256_loadu_ps(weight + column) + offset));
    }
}

typedef struct {
    const float *at;
    int64_t head_stride, token_stride;
} Heads;

typedef struct {
    Heads query, key, value; /* of one new token for each sequence */
    float *keys, *values;    /* the cache, by slot, head and position */
    float *output;
    const int64_t *places; /* each sequence's position and slot */
    int64_t sequences, heads, groups, room, key_width, value_width, window;
    double scale;
    int64_t next;
} Attention;

/* Cache one head's new key and value, and attend with the group of query heads that shares them. */
static void attend_with_head(const Attention *a, int64_t sequence, int64_t head) {
    int64_t position = a->places[2 * sequence], base = (a->places[2 * sequence + 1] * a->heads + head) * a->room;
    int64_t first = a->window && position >= a->window ? position + 1 - a->window : 0, count = position + 1 - first;
    memcpy(a->keys + (base + position) * a->key_width,
           a->key.at + head * a->key.head_stride + sequence * a->key.token_stride, sizeof(float) * a->key_width);
    memcpy(a->values + (base + position) * a->value_width,
           a->value.at + head * a->value.head_stride + sequence * a->value.token_stride,
           sizeof(float) * a->value_width);
    float queries[a->groups * a->key_width], scores[a->groups * count], scale = a->scale;
    for (int64_t group = 0; group < a->groups; group++)
        memcpy(queries + group * a->key_width,
               a->query.at + (head * a->groups + group) * a->query.head_stride + sequence * a->query.token_stride,
               sizeof(float) * a->key_width);
    const Weight keys = {FP32, count, a->key_width, (const char *)(a->keys + (base + first) * a->key_width)};
    work(&(Job){&keys, queries, scores, a->groups, 0, 0});
    for (int64_t group = 0; group < a->groups; group++) {
        float *shares = scores + group * count, largest = -INFINITY, total = 0;
        for (int64_t at = 0; at < count; at++)
            largest = shares[at] * scale > largest ? shares[at] * scale : largest;
        for (int64_t at = 0; at < count; at++)
            total += shares[at] = expf(shares[at] * scale - largest);
        float *output = a->output + ((sequence * a->heads + head) * a->groups + group) * a->value_width;
        for (int64_t column = 0; column < a->value_width; column += 8 * TILE) {
            const float *values = a->values + (base + first) * a->value_width + column;
            __m256 sums[TILE] = {0};
            for (int64_t at = 0; at < count; at++, values += a->value_width)
                UNROLL for (int part = 0; part < TILE; part++)
                    sums[part] += _mm256_loadu_ps(values + 8 * part) * shares[at];
            UNROLL for (int part = 0; part < TILE; part++)
                _mm256_storeu_ps(output + column + 8 * part, sums[part] / total);
        }
    }
}

static void attend_with_heads(void *argument) {
    Attention *a = argument;
    for (int64_t task; (task = __atomic_fetch_add(&a->next, 1, __ATOMIC_RELAXED)) < a->sequences * a->heads;)
        attend_with_head(a, task / a->heads, task % a->heads);
}

/* Each sequence must see TILE positions or more. Keys' widths are multiples of 8, and values' of 32. */
void attend(Attention *attention, int threads) { share(attend_with_heads, attention, threads); }
