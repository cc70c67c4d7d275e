/* Holds the rows that GET_ROWS gives against the table's. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "expectation.h"
#include "messages.h"

/* The row of the table for a row of the result, or -1 if its index is out of range. */
static int64_t table_row(const CheckedNode *checked, int64_t row) {
    const int64_t rows = checked->node->src[0]->ne[1];
    const int32_t index = ((const int32_t *)checked->inputs[1].bytes)[row];
    return index >= 0 && index < rows ? row / checked->node->ne[1] * rows + index : -1;
}

static void look_up(CheckedNode *checked, Values *blocks) {
    const Region table = region_of(checked->node->src[0]);
    for (int64_t row = 0; row < row_count(blocks->ne); row++) {
        uint8_t *into = blocks->bytes + (size_t)row * blocks->row_bytes;
        const int64_t found = table_row(checked, row);
        if (found < 0)
            memset(into, 0, blocks->row_bytes);
        else if (checked->has_file_weights)
            file_weight_read(&checked->weights, row_offset(&table, found), blocks->row_bytes, into);
        else
            memcpy(into, checked->inputs[0].bytes + (size_t)found * blocks->row_bytes, blocks->row_bytes);
    }
}

/* Whether the device has other bytes than the file in the rows that were looked up. */
static bool was_converted_wrongly(CheckedNode *checked, const Values *in_file) {
    const Ggml *ggml = checked->graph->ggml;
    const Region table = region_of(checked->node->src[0]);
    if (!checked->has_file_weights || !is_readable(ggml, table.tensor)) return false;
    Values on_device = values_borrow(ggml, &table);
    bool differs = false;
    for (int64_t row = 0; row < row_count(in_file->ne) && !differs; row++) {
        const int64_t found = table_row(checked, row);
        const size_t size = in_file->row_bytes;
        differs = found >= 0 &&
                  memcmp(on_device.bytes + (size_t)found * size, in_file->bytes + (size_t)row * size, size) != 0;
    }
    values_free(&on_device);
    return differs;
}

Judgement judge_lookup(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    const GgmlTensor *node = checked->node;
    Values blocks = values_new(ggml, node->src[0]->type, node->ne);
    look_up(checked, &blocks);
    Expectation expectation = expect(values_floats(ggml, &blocks), node->type, node->ne, ROW_TOLERANCE);
    for (int64_t row = 0; row < row_count(node->ne); row++) {
        if (table_row(checked, row) < 0) allow_anything(&expectation, row);
    }
    Judgement judgement = compare(&expectation, values_floats(ggml, &checked->result));
    if (judgement.outcome == WRONG)
        judgement.cause = was_converted_wrongly(checked, &blocks) ? IN_CONVERSION : IN_OPERATION;

    const Survey survey = survey_of(ggml, &blocks);
    if (checked->has_file_weights && (survey.is_spoilt || survey.has_minus_infinity)) {
        judgement = (Judgement){.outcome = WRONG, .cause = IN_FILE, .excess = INFINITY, .error = INFINITY};
        snprintf(judgement.detail, DETAIL_BYTES, "row %" PRId64 " of the weights holds NaN or an infinity",
                 table_row(checked, survey.suspect / node->ne[0]));
    }
    expectation_free(&expectation);
    values_free(&blocks);
    return judgement;
}
