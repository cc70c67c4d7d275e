/* The check's way in: it follows the program's schedulers, and chooses the graphs to check.
 * docs/internals/checking-a-run.md says how the files of this folder work together. */
#ifndef CHECK_SCHEDULERS_H
#define CHECK_SCHEDULERS_H

#include "library.h"

/* These two take the place of ggml's functions. */
bool scheduler_allocate(const Library *library, GgmlScheduler *scheduler, GgmlGraph *graph);
int scheduler_compute(const Library *library, GgmlScheduler *scheduler, GgmlGraph *graph);

void scheduler_note_callback(GgmlScheduler *scheduler, GgmlNodeCallback callback, void *argument);
void scheduler_forget(const GgmlScheduler *scheduler);

#endif
