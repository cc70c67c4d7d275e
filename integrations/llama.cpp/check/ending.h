/* Has the verdict ready at all times, since a program may end in any way. */
#ifndef CHECK_ENDING_H
#define CHECK_ENDING_H

/* Call it whenever the findings have changed. */
void publish_findings(void);

#endif
