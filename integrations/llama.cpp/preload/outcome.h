/* Tells the user how a load went, and writes its plan. */
#ifndef PRELOAD_OUTCOME_H
#define PRELOAD_OUTCOME_H

#include "load.h"

/* Does nothing for a load that has failed or gave its weights no memory. It stops the program if the plan cannot be
 * written, or if weights had to be mapped and are not. */
void report_outcome(const Load *load);

#endif
