/* What a user of llama.cpp can do to avoid a fault. */
#ifndef CHECK_REMEDIES_H
#define CHECK_REMEDIES_H

#include "findings.h"

enum { REMEDY_BYTES = 2 * PATH_BYTES };

/* Writes options for the program, or a variable to set for it. It stays empty if none is known. */
void find_remedy(const FaultKind *kind, char remedy[REMEDY_BYTES]);

#endif
