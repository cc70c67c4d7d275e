#include "holes.h"

enum { LEAST_HOLE = 1 << 16, LEAST_CUT = 64 };

bool lies_in_final_zeros(const FileWeight *weights) {
    const GgufFile *file = weights->gguf;
    return file && file->blank_tensors >= 2 && weights->blocks >= file->bytes + file->size - file->final_zeros;
}

typedef struct {
    const uint8_t *bytes;
    size_t size;
    size_t row_bytes;
    size_t least_cut; /* less may be chance, or a dead block */
} Matrix;

/* Whether that part of a row is mostly in use. It is not where a matrix is padded with columns of zeros. */
static bool is_in_use(const Matrix *matrix, size_t start, size_t length) {
    size_t used = 0;
    for (size_t i = start; i < start + length; i++) used += matrix->bytes[i] != 0;
    return 2 * used > length;
}

static bool cuts_a_row(const Matrix *matrix, size_t start, size_t end) {
    const size_t row = matrix->row_bytes;
    const size_t head = (row - start % row) % row;
    const size_t tail = end % row;
    if (head >= matrix->least_cut && start >= row && is_in_use(matrix, start - row, head)) return true;
    return tail >= matrix->least_cut && end + row <= matrix->size && is_in_use(matrix, end - tail + row, tail);
}

bool has_a_hole(const Ggml *ggml, const GgmlTensor *matrix, const FileWeight *weights) {
    if (!weights->gguf || weights->start || !ggml->ggml_is_contiguous(matrix)) return false;
    const Matrix whole = {weights->blocks, ggml->ggml_nbytes(matrix), matrix->nb[1], LEAST_CUT + matrix->nb[0]};
    for (size_t probe = 0; probe < whole.size; probe += LEAST_HOLE) {
        size_t start = probe;
        size_t end = probe;
        while (end < whole.size && !whole.bytes[end]) end++;
        while (start && !whole.bytes[start - 1]) start--;
        if (end - start >= LEAST_HOLE && cuts_a_row(&whole, start, end)) return true;
        probe = end / LEAST_HOLE * LEAST_HOLE;
    }
    return false;
}
