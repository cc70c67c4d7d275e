/* A file that holds failed nodes with their inputs. It is a GGUF, whose keys list tensors in an order in which they can
 * be made. A tensor that has bytes is also a tensor of the GGUF, of type i8 and named by its index. */
#ifndef CHECK_SAVED_NODES_H
#define CHECK_SAVED_NODES_H

#include "findings.h"
#include "rpk_xxh3.h"

#define SAVED_FIELDS "repack.failure.fields" /* i64: a SavedTensor for each */
#define SAVED_DIGEST "repack.failure.digest" /* u8 */
#define SAVED_NAMES "repack.failure.names"
#define SAVED_OPERATIONS "repack.failure.operations" /* by name, since versions of ggml number them anew */
#define SAVED_PLACES "repack.failure.places"         /* the names of the device, and of its weights' buffer type */

enum { GGUF_U8 = 0, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_I64 = 11 };
enum { NO_BYTES, WITH_VALUES, WITH_WEIGHTS };

typedef struct {
    int64_t type;
    int64_t ne[GGML_AXES];
    int64_t nb[GGML_AXES];
    int64_t op_params[GGML_OP_WORDS];
    int64_t sources[GGML_SOURCES]; /* indices, or -1 */
    int64_t viewed;                /* the same */
    int64_t view_offset;
    int64_t contents;
    int64_t is_result;
} SavedTensor;

enum { SAVED_WORDS = sizeof(SavedTensor) / sizeof(int64_t) };

/* The tensor of `all_bytes` that has those of the tensor at that index, or NULL. */
const GgmlTensor *saved_bytes(const Ggml *ggml, GgmlContext *all_bytes, size_t index);

/* Of the fields, the operations and the bytes. Damage to them would look like a fault of the backend's. */
Digest saved_digest(const Ggml *ggml, const GgufContext *file, GgmlContext *all_bytes);

bool wants_saving(const Fault *fault);

/* Saves the nodes from `first` to `last`, which must not have run yet, and notes the path in the fault. It says why if
 * it cannot. */
void save_nodes(const CheckedGraph *graph, int first, int last, GgmlTensor *const *results, size_t result_count,
                Fault *fault);

#endif
