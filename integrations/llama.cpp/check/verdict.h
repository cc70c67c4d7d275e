/* Puts the findings into words, and into JSON. */
#ifndef CHECK_VERDICT_H
#define CHECK_VERDICT_H

#include <stdio.h>

void write_verdict(FILE *out);

/* One object, with the `verdict` among its members. docs/reference/run-check.md lists them. */
void write_report(FILE *out, const char *verdict);

#endif
