/* What the environment asks of the check. */
#ifndef CHECK_SETTINGS_H
#define CHECK_SETTINGS_H

#include <stdbool.h>

bool is_checking(void);

/* After the first graphs, one in this many is checked. */
long check_period(void);

/* These folders are NULL unless they are set. With one for results, repack prints the verdict and this library does
 * not. */
const char *results_folder(void);
const char *failures_folder(void);

#endif
