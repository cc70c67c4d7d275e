/* Writes a plan: the layout that a run chose for each weight, as the JSON that `repack convert --plan` reads. */
#ifndef RPK_PLAN_H
#define RPK_PLAN_H

#include <stdio.h>

#include "rpk_routes.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The file that REPACK_WRITE_PLAN names, or NULL. */
const char *rpk_plan_path(void);

/* Writes the plan to `path`, unless that would destroy another file, or the plan of this process's first model.
 * `device` describes the device that takes planes, or is "CPU". It leaves a `line` for the user, which is a refusal if
 * the load is to fail. Two threads must not call it at once. */
rpk_verdict rpk_write_plan(const char *path, const char *device, const rpk_placement *placements, size_t count,
                           char *line, size_t size);

void rpk_write_json_string(FILE *file, const char *text);

#ifdef __cplusplus
}
#endif

#endif
