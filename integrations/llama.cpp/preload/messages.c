#define _POSIX_C_SOURCE 200809L
#include "messages.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void write_line(const char *format, va_list arguments) {
    char line[LINE_BYTES];
    vsnprintf(line, sizeof line, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    /* Names come from files, and must not steer a terminal. */
    for (char *character = line; *character; character++) {
        if ((unsigned char)*character < ' ' || *character == '\x7f') *character = '?';
    }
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
