/* The Python binding of the reference in c/. c_reference.py is its only caller. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "c/rows.h"

/* Raise it, here and in c_reference.py, when the arguments change. */
enum { INTERFACE = 2 };

static bool refuse(void) {
    PyErr_SetString(PyExc_ValueError, "the buffers do not fit the rows");
    return false;
}

/* Reads (type, columns, reach, step, least_share, least_step). Returns false with an exception set. */
static bool parse_rows(PyObject *format, const Py_buffer *blocks, Rows *rows) {
    const char *name;
    if (!PyArg_ParseTuple(format, "snffff", &name, &rows->columns, &rows->reach, &rows->step, &rows->least_share,
                          &rows->least_step))
        return false;
    rows->decoder = reference_decoder(name);
    if (!rows->decoder || rows->columns <= 0 || rows->columns > INT32_MAX) return refuse();
    if (rows->columns % rows->decoder->block_weights) return refuse();
    const ptrdiff_t row_bytes = bytes_of(rows->decoder, rows->columns);
    rows->blocks = blocks->buf;
    rows->count = blocks->len / row_bytes;
    return blocks->len % row_bytes == 0 || refuse();
}

static ptrdiff_t floats_in(const Py_buffer *buffer) { return buffer->len / (ptrdiff_t)sizeof(float); }

static bool windows_fit(const Window *windows, ptrdiff_t count, ptrdiff_t vectors, ptrdiff_t columns) {
    for (ptrdiff_t w = 0; w < count; w++) {
        const Window window = windows[w];
        if (window.vector < 0 || window.vector >= vectors) return false;
        if (window.start < 0 || window.start >= window.stop || window.stop > columns) return false;
    }
    return true;
}

static PyObject *none_unless_failed(bool had_memory) {
    if (PyErr_Occurred()) return NULL;
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *knows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(reference_decoder(name) != NULL) : NULL;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *format;
    Py_buffer blocks, weights;
    if (!PyArg_ParseTuple(arguments, "O!y*w*", &PyTuple_Type, &format, &blocks, &weights)) return NULL;
    Rows rows;
    bool had_memory = true;
    if (parse_rows(format, &blocks, &rows) && (floats_in(&weights) == rows.count * rows.columns || refuse())) {
        Py_BEGIN_ALLOW_THREADS
        had_memory = reference_decode(&rows, weights.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&weights);
    return none_unless_failed(had_memory);
}

static PyObject *survey(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *format;
    Py_buffer blocks;
    if (!PyArg_ParseTuple(arguments, "O!y*", &PyTuple_Type, &format, &blocks)) return NULL;
    Rows rows;
    Survey found = {0};
    if (parse_rows(format, &blocks, &rows)) {
        Py_BEGIN_ALLOW_THREADS
        reference_survey(&rows, &found);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks);
    if (PyErr_Occurred()) return NULL;
    return Py_BuildValue("ffnn", found.largest_size, found.largest_weight, found.zero_rows, found.unresolved);
}

/* The three results are f32 [windows, pitch], and the rows' own start at `first_row` in each. */
static PyObject *multiply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *format;
    Py_buffer blocks, vectors, windows, results[3];
    Py_ssize_t first_row, pitch;
    if (!PyArg_ParseTuple(arguments, "O!y*y*y*(w*w*w*)nn", &PyTuple_Type, &format, &blocks, &vectors, &windows,
                          &results[0], &results[1], &results[2], &first_row, &pitch))
        return NULL;
    Rows rows;
    bool had_memory = true;
    if (parse_rows(format, &blocks, &rows)) {
        const ptrdiff_t count = windows.len / (ptrdiff_t)sizeof(Window);
        bool fits = first_row >= 0 && pitch > 0 && first_row <= pitch - rows.count &&
                    windows_fit(windows.buf, count, floats_in(&vectors) / rows.columns, rows.columns);
        for (int i = 0; i < 3; i++) fits = fits && floats_in(&results[i]) / pitch == count;
        if (fits || refuse()) {
            const Sums sums = {(float *)results[0].buf + first_row, (float *)results[1].buf + first_row,
                               (float *)results[2].buf + first_row, pitch};
            Py_BEGIN_ALLOW_THREADS
            had_memory = reference_multiply(&rows, vectors.buf, windows.buf, count, sums);
            Py_END_ALLOW_THREADS
        }
    }
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&vectors);
    PyBuffer_Release(&windows);
    for (int i = 0; i < 3; i++) PyBuffer_Release(&results[i]);
    return none_unless_failed(had_memory);
}

/* A row of results, and the row of a table that it is held against. */
typedef struct {
    int32_t position;
    int32_t pair;
    float factor;
    float underflow;
} Comparison;

static bool comparisons_fit(const Comparison *comparisons, ptrdiff_t count, ptrdiff_t positions, ptrdiff_t pairs) {
    for (ptrdiff_t i = 0; i < count; i++) {
        const Comparison one = comparisons[i];
        if (one.position < 0 || one.position >= positions || one.pair < 0 || one.pair >= pairs) return false;
    }
    return true;
}

/* The first three arrays have rows of `length` floats. The last gets a float for each comparison. */
static PyObject *worst_errors(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { RESULTS, EXPECTED, SIZES, COMPARISONS, WORST, BUFFERS };
    Py_buffer buffers[BUFFERS];
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "ny*y*y*y*w*", &length, &buffers[RESULTS], &buffers[EXPECTED], &buffers[SIZES],
                          &buffers[COMPARISONS], &buffers[WORST]))
        return NULL;
    const Comparison *comparisons = buffers[COMPARISONS].buf;
    const ptrdiff_t count = buffers[COMPARISONS].len / (ptrdiff_t)sizeof(Comparison);
    const bool fits = length > 0 && buffers[SIZES].len == buffers[EXPECTED].len && floats_in(&buffers[WORST]) == count &&
                      comparisons_fit(comparisons, count, floats_in(&buffers[RESULTS]) / length,
                                      floats_in(&buffers[EXPECTED]) / length);
    if (fits || refuse()) {
        const float *results = buffers[RESULTS].buf, *expected = buffers[EXPECTED].buf, *sizes = buffers[SIZES].buf;
        float *worst = buffers[WORST].buf;
        Py_BEGIN_ALLOW_THREADS
        for (ptrdiff_t i = 0; i < count; i++) {
            const Comparison one = comparisons[i];
            worst[i] = reference_worst_error(results + one.position * length, one.factor, expected + one.pair * length,
                                             sizes + one.pair * length, one.underflow, length);
        }
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&buffers[i]);
    return none_unless_failed(true);
}

static PyMethodDef methods[] = {
    {.ml_name = "knows", .ml_meth = knows, .ml_flags = METH_VARARGS},
    {.ml_name = "decode", .ml_meth = decode, .ml_flags = METH_VARARGS},
    {.ml_name = "survey", .ml_meth = survey, .ml_flags = METH_VARARGS},
    {.ml_name = "multiply", .ml_meth = multiply, .ml_flags = METH_VARARGS},
    {.ml_name = "worst_errors", .ml_meth = worst_errors, .ml_flags = METH_VARARGS},
    {.ml_name = NULL},
};

static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_reference", .m_methods = methods};

PyMODINIT_FUNC PyInit__reference(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "INTERFACE", INTERFACE) < 0) Py_CLEAR(module);
    return module;
}
