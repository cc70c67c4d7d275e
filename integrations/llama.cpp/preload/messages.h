/* Talks to the user, on stderr. llama.cpp's own log will not do, since most programs hide it. */
#ifndef PRELOAD_MESSAGES_H
#define PRELOAD_MESSAGES_H

#include <stddef.h>

enum { LINE_BYTES = 8192 };

/* Names come from files, and must not steer a terminal. */
void make_printable(char *text);

__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* Says why, and ends the program with exit code 1. It is for where llama.cpp cannot be told of a failure. */
__attribute__((format(printf, 1, 2))) _Noreturn void stop(const char *format, ...);

/* Zeroed memory for the library's own small records. It stops the program if there is none. */
void *allocate(size_t count, size_t size);

/* The same for large arrays, which are not zeroed. */
void *allocate_unset(size_t size);

/* Returns the array with room for one more than its `count` items. */
void *with_room(void *items, size_t count, size_t item_size);

/* The word as a shell needs it, in new memory. */
char *quoted(const char *word);

#endif
