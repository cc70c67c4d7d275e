#define _GNU_SOURCE
#include "library.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unwind.h>

#include "messages.h"

#define LANDMARK "ggml_nbytes" /* every ggml has it, and this library has none of its own */

static _Atomic(Library *) libraries;

/* A handle of the loaded library that has this address, or NULL. */
static void *handle_of(const void *address) {
    Dl_info info;
    return dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

static void *symbol_seen_from(const void *address, const char *name) {
    void *handle = handle_of(address);
    if (!handle) return NULL;
    void *symbol = dlsym(handle, name);
    dlclose(handle);
    return symbol;
}

static void find_function(void *scope, const char *name, void *pointer, const char **missing) {
    void *address = dlsym(scope, name);
    memcpy(pointer, (const void *)&address, sizeof address);
    if (!address && missing) *missing = name;
}

static Library *add_library(void *scope, const void *landmark) {
    Library *library = allocate(1, sizeof *library);
    const char **missing = &library->missing;
#define FIND(result, name, parameters) find_function(scope, #name, (void *)&library->ggml.name, missing);
    GGML_BASIC_FUNCTIONS(FIND)
    GGML_LOADING_FUNCTIONS(FIND)
    missing = &library->missing_for_check;
    GGML_CHECKING_FUNCTIONS(FIND)
#undef FIND
    find_function(scope, "gguf_init_from_file_ptr", (void *)&library->gguf_init_from_file_ptr, NULL);

    Dl_info info;
    library->path = dladdr(landmark, &info) ? info.dli_fname : "ggml";
    /* Without a lock, which could deadlock with the dynamic linker's. A second entry for one library does no harm. */
    library->next = libraries;
    while (!atomic_compare_exchange_weak(&libraries, &library->next, library)) continue;
    return library;
}

/* Python loads ggml outside the global scope, where only the caller's own dependencies lead to it. */
static const Library *find_library(const void *caller) {
    const void *global = dlsym(RTLD_NEXT, LANDMARK);
    const void *landmark = global ? global : symbol_seen_from(caller, LANDMARK);
    if (!landmark) {
        /* After a tail call, `caller` is whoever called ggml's caller. */
        if (libraries && !libraries->next) return libraries;
        stop("cannot tell which ggml this program calls; start it without repack run");
    }
    for (const Library *library = libraries; library; library = library->next) {
        if (memcmp(&library->ggml.ggml_nbytes, &landmark, sizeof landmark) == 0) return library;
    }
    void *never_closed = handle_of(landmark); /* so that the functions stay where they are */
    return add_library(global ? RTLD_NEXT : never_closed, landmark);
}

const Library *library_of(const void *caller) {
    enum { SLOTS = 61 };
    static _Thread_local struct {
        const void *caller;
        const Library *library;
    } recent[SLOTS];

    const size_t slot = (uintptr_t)caller % SLOTS;
    if (recent[slot].caller != caller) {
        recent[slot].library = find_library(caller);
        recent[slot].caller = caller;
    }
    return recent[slot].library;
}

bool library_is_known(const Library *library, bool for_check) {
    const char *remedy = "Use a llama.cpp from b5649 to 1.0, or a newer repack; or run the GGUF without repack run";
    const char *missing = library->missing || !for_check ? library->missing : library->missing_for_check;
    if (missing)
        say("%s lacks the function %s. %s", library->path, missing, remedy);
    else if (!ggml_structs_match(&library->ggml))
        say("%s lays out its tensors' structs in a way that repack does not know. %s", library->path, remedy);
    else
        return true;
    return false;
}

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static _Unwind_Reason_Code note_loader(struct _Unwind_Context *frame, void *loader) {
    const void *address = (const void *)_Unwind_GetIP(frame); /* NOLINT(performance-no-int-to-ptr) */
    Dl_info info;
    if (!dladdr(address, &info) || !info.dli_sname) return _URC_NO_REASON;
    if (!starts_with(info.dli_sname, "llama_model_load_from_") &&
        !starts_with(info.dli_sname, "llama_load_model_from_"))
        return _URC_NO_REASON;
    *(const void **)loader = address;
    return _URC_END_OF_STACK;
}

/* Those functions cannot be wrapped instead: their arguments differ in every version, and ctypes calls them directly. */
static const void *address_in_loader(void) {
    const void *address = NULL;
    _Unwind_Backtrace(note_loader, (void *)&address);
    return address;
}

Loader loader_on_the_stack(void) {
    const void *loader = address_in_loader();
    if (!loader) return NO_LOADER;
    return symbol_seen_from(loader, "llama_reads_repack_containers") ? PATCHED_LOADER : STOCK_LOADER;
}

bool find_for_loader(const char *name, void *pointer) {
    const void *loader = address_in_loader();
    const void *address = loader ? symbol_seen_from(loader, name) : NULL;
    memcpy(pointer, (const void *)&address, sizeof address);
    return address != NULL;
}
