/* Talks to the user, on stderr. llama.cpp's own log will not do, since most programs hide it. */
#ifndef PRELOAD_MESSAGES_H
#define PRELOAD_MESSAGES_H

#include <stddef.h>

enum { LINE_BYTES = 8192 };

__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* Says why, and ends the program with exit code 1. It is for where llama.cpp cannot be told of a failure. */
__attribute__((format(printf, 1, 2))) _Noreturn void stop(const char *format, ...);

/* Zeroed memory for the library's own small records. It stops the program if there is none. */
void *allocate(size_t count, size_t size);

/* The word as a shell needs it, in new memory. */
char *quoted(const char *word);

#endif
