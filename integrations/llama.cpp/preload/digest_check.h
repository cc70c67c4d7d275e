/* Holds all of a container's tensors against their digests, while llama.cpp is busy with the vocabulary. */
#ifndef PRELOAD_DIGEST_CHECK_H
#define PRELOAD_DIGEST_CHECK_H

#include "container.h"

typedef struct DigestCheck DigestCheck;

/* It starts on the cores that the caller does not use. */
DigestCheck *digest_check_begin(const Container *container);

/* Helps with the rest. It says what is wrong if it returns false. */
bool digest_check_finish(DigestCheck *check);

/* Gives up what is not done yet. NULL is allowed. */
void digest_check_free(DigestCheck *check);

#endif
