#define _POSIX_C_SOURCE 200809L
#include "messages.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void make_printable(char *text) {
    for (char *character = text; *character; character++) {
        if ((unsigned char)*character < ' ' || *character == '\x7f') *character = '?';
    }
}

static void write_line(const char *format, va_list arguments) {
    char line[LINE_BYTES];
    vsnprintf(line, sizeof line, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    make_printable(line);
    fprintf(stderr, "repack: %s\n", line);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

void stop(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
    fflush(stdout);
    fflush(stderr);
    _exit(1); /* exit handlers would run under the feet of the program's other threads */
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) stop("out of memory");
    return memory;
}

void *allocate_unset(size_t size) {
    void *memory = malloc(size ? size : 1);
    if (!memory) stop("out of memory");
    return memory;
}

void *with_room(void *items, size_t count, size_t item_size) {
    const bool is_full = (count & (count - 1)) == 0; /* it doubles at each power of two */
    if (!is_full) return items;
    void *larger = allocate(2 * count, item_size);
    if (count) memcpy(larger, items, count * item_size);
    free(items);
    return larger;
}

char *quoted(const char *word) {
    static const char PLAIN[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:@%,";
    static const char ESCAPED_QUOTE[] = "'\\''";
    const size_t length = strlen(word);
    char *result = allocate(length * strlen(ESCAPED_QUOTE) + sizeof "''", 1);
    if (strspn(word, PLAIN) == length) return memcpy(result, word, length);

    char *end = result;
    *end++ = '\'';
    for (const char *next = word; *next; next++) {
        if (*next == '\'')
            end = stpcpy(end, ESCAPED_QUOTE);
        else
            *end++ = *next;
    }
    *end = '\'';
    return result;
}
