/* Opens a container: reads the manifest in its header (docs/reference/container.md), and holds it against the GGUF
 * tensors. */
#include "rpk.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "rpk_container.h"
#include "rpk_digests.h"
#include "rpk_edits.h"
#include "rpk_layout.h"
#include "rpk_rewritten.h"

/* From this version on, a source's tensor may pass ggml's limits, and its blocks may span rows. */
enum { BEYOND_GGML_VERSION = 2, SOURCE_AXES = 8 };

/* A container has all these keys but SPLIT. Those from NAMES on are lists, with an item for each tensor; SHAPES has
 * several. */
enum { SPLIT, VERSION, ALIGNMENT, TARGET, NAMES, TYPES, RANKS, SHAPES, LAYOUTS, KEEPS_RAW, FIRST_PLANES, KEY_COUNT };

static const struct {
    const char *name;
    uint32_t type;
} KEYS[KEY_COUNT] = {
    [SPLIT] = {"split.count", VALUE_U16},
    [VERSION] = {RPK_VERSION_KEY, VALUE_U32},
    [ALIGNMENT] = {"general.alignment", VALUE_U32},
    [TARGET] = {"repack.target", VALUE_STRING},
    [NAMES] = {"repack.tensor.name", VALUE_STRING},
    [TYPES] = {"repack.tensor.type", VALUE_U32},
    [RANKS] = {"repack.tensor.rank", VALUE_U32},
    [SHAPES] = {"repack.tensor.shape", VALUE_U64},
    [LAYOUTS] = {"repack.tensor.layout", VALUE_STRING},
    [KEEPS_RAW] = {"repack.tensor.keeps_raw", VALUE_BOOL},
    [FIRST_PLANES] = {RPK_PLANES_KEY, VALUE_U32},
};

/* Walks through the manifest's lists and the GGUF tensors side by side. */
typedef struct {
    Value values[KEY_COUNT];
    uint32_t format_version;
    const uint8_t *next_name;
    const uint8_t *next_layout;
    size_t next_size; /* in SHAPES */
    Stored *stored;
    size_t stored_count;
    size_t stored_taken;
    uint64_t data_start;
    uint64_t next_digest;
    rpk_error *error;
} Reader;

static uint64_t sizes_listed(uint64_t rank) { return rank > RPK_MOST_AXES ? rank : RPK_MOST_AXES; }

static uint64_t all_sizes_listed(const Value *ranks) {
    uint64_t count = 0;
    for (size_t i = 0; i < ranks->count; i++) count += sizes_listed(rpk_number_at(ranks, i));
    return count;
}

/* The keys before it must be known to be so. */
static bool is_as_expected(const Reader *reader, int key) {
    const Value *value = &reader->values[key];
    if (!value->data || value->type != KEYS[key].type || value->is_array != (key >= NAMES)) return false;
    if (key == SHAPES) return value->count == all_sizes_listed(&reader->values[RANKS]);
    return key < NAMES || value->count == reader->values[NAMES].count;
}

static bool check_keys(Reader *reader) {
    /* The version comes first, since a newer one may have other keys. */
    if (is_as_expected(reader, VERSION)) reader->format_version = (uint32_t)rpk_number_at(&reader->values[VERSION], 0);
    if (reader->format_version == 0) return rpk_fail(reader->error, MALFORMED("bad " RPK_VERSION_KEY));
    if (reader->format_version > rpk_newest_format_version())
        return rpk_fail(reader->error,
                        "has the newer container format version %" PRIu32 ", and this program reads up to %" PRIu32
                        "; " UPGRADE,
                        reader->format_version, rpk_newest_format_version());
    for (int key = VERSION; key < KEY_COUNT; key++) {
        if (!is_as_expected(reader, key)) return rpk_fail(reader->error, MALFORMED("bad %s"), KEYS[key].name);
    }
    if (rpk_number_at(&reader->values[ALIGNMENT], 0) != RPK_ALIGNMENT)
        return rpk_fail(reader->error, MALFORMED("bad %s"), KEYS[ALIGNMENT].name);
    return true;
}

/* The next GGUF tensor, or NULL if no more are left for the source's tensors. */
static const Stored *take_stored(Reader *reader) {
    if (reader->stored_taken + LAST_TENSORS >= reader->stored_count) return NULL;
    return &reader->stored[reader->stored_taken++];
}

/* Whether it is "TENSOR:PLANE", or "repack~NUMBER:PLANE", which stands in where that is taken or too long. */
static bool is_name_of_plane(Text name, const char *tensor, const char *plane) {
    static const char STAND_IN[] = "repack~";
    const size_t plane_size = strlen(plane);
    if (name.size <= plane_size) return false;
    const Text owner = {name.start, name.size - plane_size - 1};
    if (name.start[owner.size] != ':' || memcmp(name.start + owner.size + 1, plane, plane_size) != 0) return false;
    return rpk_text_is(owner, tensor) ||
           (owner.size > strlen(STAND_IN) && memcmp(owner.start, STAND_IN, strlen(STAND_IN)) == 0);
}

static bool is_name_of_raw(Text name, const char *tensor) {
    return strlen(tensor) > NAME_BYTES ? is_name_of_plane(name, tensor, RPK_RAW) : rpk_text_is(name, tensor);
}

static bool read_raw(Reader *reader, const Stored *source, rpk_tensor *tensor) {
    const Stored *raw = take_stored(reader);
    if (!raw || !is_name_of_raw(raw->name, tensor->name) || raw->type != source->type ||
        memcmp(raw->shape, source->shape, sizeof raw->shape) != 0)
        return rpk_fail(reader->error, MALFORMED("the source bytes of '%s' are not as listed"), tensor->name);
    tensor->raw_offset = reader->data_start + raw->offset;
    return true;
}

static bool read_planes(Reader *reader, const DeclaredLayout *layout, const Stored *source, rpk_tensor *tensor) {
    for (const DeclaredPlane *plane = layout->planes; plane < layout->planes + layout->plane_count; plane++) {
        const Stored *stored = take_stored(reader);
        uint64_t size;
        if (!stored || !is_name_of_plane(stored->name, tensor->name, plane->name))
            return rpk_fail(reader->error, MALFORMED("'%s' lacks the plane %s of %s"), tensor->name, plane->name,
                            layout->id);
        if (stored->type->id != plane->stored_type || !rpk_plane_size(layout, plane, source, &size) ||
            stored->size != size)
            return rpk_fail(reader->error, MALFORMED("plane %s of '%s' has the wrong type or size for %s"),
                            plane->name, tensor->name, layout->id);
        tensor->planes[tensor->plane_count++] = (rpk_plane){
            .name = plane->name,
            .offset = reader->data_start + stored->offset,
            .size = size,
            .for_restore = plane->for_restore,
        };
    }
    return true;
}

/* The outermost axes are merged into the last that ggml has. */
static bool read_shape(Reader *reader, uint64_t rank, uint64_t shape[RPK_MOST_AXES]) {
    for (size_t axis = 0; axis < sizes_listed(rank); axis++) {
        const uint64_t size = rpk_number_at(&reader->values[SHAPES], reader->next_size++);
        if (axis >= rank && size != 1) return false;
        if (axis < RPK_MOST_AXES)
            shape[axis] = size;
        else if (!rpk_multiply(&shape[RPK_MOST_AXES - 1], size))
            return false;
    }
    return true;
}

static bool make_vector(uint64_t shape[RPK_MOST_AXES], uint64_t *rank) {
    for (size_t axis = 1; axis < RPK_MOST_AXES; axis++) {
        if (!rpk_multiply(&shape[0], shape[axis])) return false;
        shape[axis] = 1;
    }
    *rank = 1;
    return true;
}

/* What the lists say of a tensor as it was in the source, in a shape that ggml can have. */
static bool read_source(Reader *reader, size_t index, uint64_t *rank, Stored *source) {
    const bool beyond_ggml = reader->format_version >= BEYOND_GGML_VERSION;
    const size_t most_name_bytes = beyond_ggml ? SOURCE_NAME_BYTES : NAME_BYTES;
    const uint64_t most_axes = beyond_ggml ? SOURCE_AXES : RPK_MOST_AXES;
    source->type_id = (uint32_t)rpk_number_at(&reader->values[TYPES], index);
    const DeclaredType *type = rpk_type_with_id(source->type_id);
    source->name = rpk_next_text(&reader->next_name);
    bool valid = source->name.size <= most_name_bytes && !memchr(source->name.start, 0, source->name.size) &&
                 rpk_number_at(&reader->values[FIRST_PLANES], index) == reader->stored_taken && *rank <= most_axes &&
                 read_shape(reader, *rank, source->shape);
    if (valid && beyond_ggml && type && source->shape[0] % type->block_weights) valid = make_vector(source->shape, rank);
    if (!valid) return rpk_fail(reader->error, MALFORMED("bad entry for '%.*s'"), SHOWN(source->name));
    return rpk_describe(source, reader->error);
}

static bool read_entry(Reader *reader, size_t index, Entry *entry) {
    uint64_t rank = rpk_number_at(&reader->values[RANKS], index);
    Stored source;
    if (!read_source(reader, index, &rank, &source)) return false;

    rpk_tensor *tensor = &entry->tensor;
    memcpy(entry->name, source.name.start, source.name.size);
    memcpy(tensor->shape, source.shape, sizeof tensor->shape);
    tensor->name = entry->name;
    tensor->type = source.type->id;
    tensor->size = source.size;
    tensor->keeps_raw = rpk_number_at(&reader->values[KEEPS_RAW], index) != 0;

    const Text layout_id = rpk_next_text(&reader->next_layout);
    const DeclaredLayout *layout = rpk_layout_called(layout_id);
    if (!layout && !rpk_text_is(layout_id, RPK_RAW))
        return rpk_fail(reader->error,
                        "has a tensor '%s' of the unknown layout '%.*s'; " UPGRADE,
                        tensor->name, SHOWN(layout_id));
    tensor->layout = layout ? layout->id : RPK_RAW;
    const bool possible = layout ? rpk_layout_takes(layout, &source, rank, reader->format_version) : tensor->keeps_raw;
    if (!possible) return rpk_fail(reader->error, MALFORMED("'%s' cannot have its layout"), tensor->name);

    if (tensor->keeps_raw && !read_raw(reader, &source, tensor)) return false;
    if (layout && !read_planes(reader, layout, &source, tensor)) return false;

    entry->layout = layout;
    entry->cutting = rpk_cutting_of(&source, rank, reader->format_version);
    entry->first_digest = reader->next_digest;
    tensor->index = index;
    tensor->piece_count = (size_t)rpk_piece_count(&entry->cutting);
    reader->next_digest += (uint64_t)tensor->piece_count * (1 + tensor->plane_count);
    return true;
}

static int compare_entries(const void *left, const void *right) {
    return strcmp((*(const Entry *const *)left)->name, (*(const Entry *const *)right)->name);
}

static bool sort_by_name(rpk_container *container, rpk_error *error) {
    const Entry **sorted = container->by_name;
    for (size_t i = 0; i < container->count; i++) sorted[i] = &container->entries[i];
    qsort(sorted, container->count, sizeof *sorted, compare_entries);
    for (size_t i = 1; i < container->count; i++) {
        if (compare_entries(&sorted[i - 1], &sorted[i]) == 0)
            return rpk_fail(error, MALFORMED("it lists '%s' twice"), sorted[i]->name);
    }
    return true;
}

static bool read_manifest(Reader *reader, rpk_container *container) {
    const uint8_t *target_data = reader->values[TARGET].data;
    const Text target = rpk_next_text(&target_data);
    container->format_version = reader->format_version;
    container->count = (size_t)reader->values[NAMES].count;
    container->target = calloc(target.size + 1, 1);
    /* One more, since calloc may fail for none. */
    container->entries = calloc(container->count + 1, sizeof *container->entries);
    container->by_name = calloc(container->count + 1, sizeof *container->by_name);
    if (!container->target || !container->entries || !container->by_name) return rpk_out_of_memory(reader->error);
    memcpy(container->target, target.start, target.size);

    reader->next_name = reader->values[NAMES].data;
    reader->next_layout = reader->values[LAYOUTS].data;
    reader->next_digest = HEADER_DIGESTS;
    for (size_t i = 0; i < container->count; i++) {
        if (!read_entry(reader, i, &container->entries[i])) return false;
    }
    if (reader->stored_taken + LAST_TENSORS != reader->stored_count)
        return rpk_fail(reader->error, MALFORMED("its planes are not those of its layouts"));
    return sort_by_name(container, reader->error);
}

/* Reads the keys and the table, and refuses a file that repack did not write as a container. */
static bool scan_header(Scanner *scanner, Reader *reader) {
    rpk_error *error = reader->error;
    for (int key = 0; key < KEY_COUNT; key++) reader->values[key].key = KEYS[key].name;
    const bool has_metadata = rpk_scan_metadata(scanner, reader->values, KEY_COUNT);
    const bool has_manifest = reader->values[VERSION].data || reader->values[FIRST_PLANES].data;
    if (has_manifest) error->is_foreign = false;
    if (!has_metadata) return false;

    const size_t count = (size_t)scanner->tensor_count;
    reader->stored_count = count;
    reader->stored = calloc(count + 1, sizeof *reader->stored);
    if (!reader->stored) return rpk_out_of_memory(error);
    const bool has_table = rpk_scan_tensors(scanner, reader->stored);
    reader->data_start = rpk_data_start(scanner);
    /* Only the first piece of a split file has the keys. */
    if (reader->values[SPLIT].data && (has_manifest || (has_table && rpk_lists_planes(reader->stored, count))))
        return rpk_refuse_split(error);
    if (!has_manifest && !scanner->needs_more)
        return rpk_fail(error, "is a GGUF, but no container; make one with repack convert");
    if (!has_table) return false;
    return !rpk_is_rewritten(reader->stored, count) || rpk_refuse_rewritten(error);
}

static bool check_structure(const Scanner *scanner, Reader *reader, rpk_container *container) {
    return check_keys(reader) && rpk_check_table(scanner, reader->stored) && read_manifest(reader, container);
}

/* The header's digest comes first, or damage could pass for a newer version or an unknown layout. */
static bool check_header(const Scanner *scanner, Reader *reader, const File *file, rpk_container *container) {
    if (reader->stored_count < LAST_TENSORS) return check_structure(scanner, reader, container); /* which says why */
    const Stored *last_two = &reader->stored[reader->stored_count - LAST_TENSORS];
    const Extent rest_of_source = rpk_extent_of(file, reader->data_start, &last_two[0]);
    const Extent list = rpk_extent_of(file, reader->data_start, &last_two[1]);

    Digests *digests = &container->digests;
    if (!rpk_read_digests(file, list, digests, reader->error)) {
        /* The file may be truncated, or its header may point to the wrong place. That is then the better cause. */
        check_structure(scanner, reader, container);
        return false;
    }
    if (!rpk_digests_equal(rpk_digest_of(scanner->start, (size_t)reader->data_start), digests->items[0]))
        return rpk_refuse_changed_header(scanner, file, rest_of_source, digests);
    if (!check_structure(scanner, reader, container)) return false;
    if (digests->count != reader->next_digest + rpk_source_digest_count(rest_of_source) + LIST_DIGESTS)
        return rpk_fail(reader->error, MALFORMED("its digests are not those of its tensors"));
    return true;
}

/* Opens the container whose header `scanner` is at the start of. Without a `file`, no digest is read. */
static rpk_container *open_scanned(Scanner *scanner, const File *file) {
    Reader reader = {.error = scanner->error};
    rpk_container *container = calloc(1, sizeof *container);
    bool is_open = false;
    if (!container)
        rpk_out_of_memory(reader.error);
    else if (scan_header(scanner, &reader))
        is_open = file ? check_header(scanner, &reader, file, container) : check_structure(scanner, &reader, container);
    free(reader.stored);
    if (is_open) return container;
    rpk_close(container);
    return NULL;
}

/* Starts an opening: until its header shows otherwise, a file is foreign. */
static bool can_address(uint64_t file_size, rpk_error *error) {
    error->is_foreign = true;
    return file_size <= PTRDIFF_MAX || rpk_fail(error, "is too large for this program's addresses; use a 64-bit build");
}

rpk_container *rpk_open_unchecked(const void *start, size_t start_size, uint64_t file_size, rpk_error *error) {
    Scanner scanner = {.start = start, .size = start_size, .file_size = file_size, .error = error};
    return can_address(file_size, error) ? open_scanned(&scanner, NULL) : NULL;
}

rpk_container *rpk_open_header(rpk_read *read, void *file, uint64_t file_size, rpk_error *error) {
    if (!can_address(file_size, error)) return NULL;
    const File whole = {read, file, file_size};
    /* Only scanning shows where a header ends. These sizes are multiples of RPK_ALIGNMENT, so they hold its padding. */
    for (uint64_t size = RPK_ALIGNMENT; size <= MOST_HEADER_BYTES; size *= 2) {
        const Extent start = {0, rpk_least(size, file_size)};
        uint8_t *header = rpk_read_extent(&whole, start, error);
        if (!header) return NULL;
        Scanner scanner = {.start = header, .size = (size_t)start.size, .file_size = file_size, .error = error};
        rpk_container *container = open_scanned(&scanner, &whole);
        free(header);
        if (!scanner.needs_more) return container;
    }
    rpk_fail(error, "has a header that is larger than any container's" DAMAGED);
    return NULL;
}

rpk_container *rpk_open(const void *start, size_t start_size, uint64_t file_size, rpk_error *error) {
    if (start_size < file_size) {
        error->is_foreign = false;
        rpk_fail(error, "cannot be checked, since rpk_open was given only a part of it; use rpk_open_header");
        return NULL;
    }
    rpk_container *container = rpk_open_header(rpk_read_memory, (void *)(uintptr_t)start, file_size, error);
    for (size_t i = 0; container && i < container->count; i++) {
        if (rpk_check_tensor(container, &container->entries[i].tensor, start, error)) continue;
        rpk_close(container);
        return NULL;
    }
    return container;
}

void rpk_close(rpk_container *container) {
    if (!container) return;
    free(container->target);
    free(container->entries);
    free(container->by_name);
    free(container->digests.items);
    free(container);
}

uint32_t rpk_format_version(const rpk_container *container) { return container->format_version; }

const char *rpk_target(const rpk_container *container) { return container->target; }

size_t rpk_tensor_count(const rpk_container *container) { return container->count; }

const rpk_tensor *rpk_tensor_at(const rpk_container *container, size_t index) {
    return index < container->count ? &container->entries[index].tensor : NULL;
}

static int compare_name(const void *name, const void *entry) {
    return strcmp(name, (*(const Entry *const *)entry)->name);
}

const rpk_tensor *rpk_find(const rpk_container *container, const char *name) {
    const Entry *const *found =
        bsearch(name, container->by_name, container->count, sizeof *container->by_name, compare_name);
    return found ? &(*found)->tensor : NULL;
}
