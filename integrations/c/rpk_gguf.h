/* Scans a GGUF header where it lies, for the keys that are asked for and the table of tensors. */
#ifndef RPK_GGUF_H
#define RPK_GGUF_H

#include "rpk_declarations.h"

enum { VALUE_U16 = 2, VALUE_U32 = 4, VALUE_BOOL = 7, VALUE_STRING = 8, VALUE_ARRAY = 9, VALUE_U64 = 10 };
enum { NAME_BYTES = 63 }; /* the most that ggml allows a tensor's name */
enum { COLUMNS, ROWS, EXPERTS }; /* the axes of a shape */
enum { LAST_TENSORS = 2 }; /* repack.source and repack.digests, which belong to no tensor of the source */

#define DAMAGED "; fetch it again, or convert the model again"
#define MALFORMED(cause) "is a malformed container (" cause ")" DAMAGED
#define UPGRADE "build this program again with a newer repack"

/* Bytes of the header, which no zero ends. */
typedef struct {
    const char *start;
    size_t size;
} Text;

/* For printf's "%.*s", and short enough for a message. */
#define SHOWN(text) (int)((text).size < 80 ? (text).size : 80), (text).start

typedef struct {
    const char *key;
    const uint8_t *data; /* NULL if the header lacks the key */
    uint32_t type;       /* of an array's items */
    bool is_array;
    uint64_t count;
} Value;

typedef struct {
    Text name;
    uint32_t type_id;
    const DeclaredType *type; /* this and `size` are set by rpk_describe */
    uint64_t shape[RPK_MOST_AXES];
    uint64_t offset; /* from the start of the data */
    uint64_t size;
} Stored;

/* Reads a header from its first byte on. */
typedef struct {
    const uint8_t *start;
    size_t size;
    uint64_t file_size;
    size_t at;
    uint64_t key_count;
    uint64_t tensor_count;
    bool needs_more; /* it failed only because the header goes on past `size` */
    rpk_error *error;
} Scanner;

/* Puts the cause in `error`, and returns false. */
#if defined(__GNUC__) && !defined(_WIN32) /* where GCC would check for an older printf, without %zu */
__attribute__((format(printf, 2, 3)))
#endif
bool rpk_fail(rpk_error *error, const char *format, ...);

/* Says so in `error`, and returns false. */
bool rpk_out_of_memory(rpk_error *error);

/* Reads up to the first key, and sets the counts. */
bool rpk_scan_start(Scanner *scanner);

/* Reads the next key and its value. */
bool rpk_scan_entry(Scanner *scanner, Text *key, Value *value);

/* Reads from the start up to the table of tensors, and fills in those of `wanted` whose keys it meets. */
bool rpk_scan_metadata(Scanner *scanner, Value *wanted, size_t wanted_count);

/* Then reads the table as it stands. */
bool rpk_scan_tensors(Scanner *scanner, Stored *tensors);

/* Where a container's data starts, once its table has been read. */
uint64_t rpk_data_start(const Scanner *scanner);

/* Describes the table's tensors, and requires that they follow each other, RPK_ALIGNMENT apart, within the file. */
bool rpk_check_table(const Scanner *scanner, Stored *tensors);

/* Of values that were scanned. */
uint64_t rpk_number_at(const Value *value, size_t index);
Text rpk_next_text(const uint8_t **data);

bool rpk_text_is(Text text, const char *string);
bool rpk_text_starts_with(Text text, const char *string);
bool rpk_text_ends_with(Text text, const char *string);

uint64_t rpk_round_up(uint64_t number, uint64_t multiple);
uint64_t rpk_least(uint64_t left, uint64_t right);

/* NULL if there is none. */
const DeclaredType *rpk_type_with_id(uint32_t id);

/* Gives `tensor`, whose name, type id and shape are set, its type and its size. */
bool rpk_describe(Stored *tensor, rpk_error *error);

/* False if the product would pass INT64_MAX, which is as far as ggml counts. */
bool rpk_multiply(uint64_t *product, uint64_t factor);

#endif
