#include "settings.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_PERIOD = 32 };

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

bool is_checking(void) {
    const char *value = setting("REPACK_CHECK");
    return value && strcmp(value, "0") != 0;
}

long check_period(void) {
    const char *value = setting("REPACK_CHECK_EVERY");
    const long period = value ? strtol(value, NULL, 10) : 0;
    return period > 0 ? period : DEFAULT_PERIOD;
}

const char *results_folder(void) { return setting("REPACK_CHECK_RESULTS"); }

const char *failures_folder(void) { return setting("REPACK_SAVE_FAILURE"); }
