#define _GNU_SOURCE
#include "ending.h"

#include <errno.h>
#include <limits.h>
#include <locale.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "findings.h"
#include "messages.h"
#include "settings.h"
#include "verdict.h"

enum { VERDICT_BYTES = 1 << 16 };

/* ---- For repack, which waits for the program ---- */

/* Each process has a file of its own, which is whole whenever the process dies. */
static void replace_report(const char *folder, const char *verdict) {
    char path[PATH_MAX];
    char draft[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.json", folder, (int)getpid());
    snprintf(draft, sizeof draft, "%s/%d.draft", folder, (int)getpid());
    FILE *file = fopen(draft, "we");
    if (file) write_report(file, verdict);
    if (!file || fclose(file) != 0 || rename(draft, path) != 0)
        stop("the check's findings cannot be written to %s (%s); set TMPDIR to a folder with room", folder,
             strerror(errno));
}

/* ---- Without repack ---- */

typedef struct {
    char text[VERDICT_BYTES];
    bool has_faults;
} Verdict;

static Verdict verdicts[2]; /* a signal finds one whole while the other is written */
static _Atomic(Verdict *) latest;
static pid_t checking_process; /* not one that it has forked */

/* Prints the verdict once, and returns whether it has faults. It is safe in a signal's handler. */
static bool print_verdict(void) {
    const Verdict *verdict = latest && getpid() == checking_process ? atomic_exchange(&latest, NULL) : NULL;
    if (!verdict) return false;
    (void)!write(STDERR_FILENO, verdict->text, strlen(verdict->text));
    return verdict->has_faults;
}

/* llama.cpp's programs end in this way on Ctrl-C. */
HOOK void _exit(int status) {
    if (print_verdict()) status = 1;
    for (;;) syscall(SYS_exit_group, status);
}

static void at_exit(void) {
    if (!latest) return;
    fflush(NULL);
    if (print_verdict()) _exit(1);
}

static void on_signal(int number) {
    if (print_verdict()) _exit(1);
    raise(number);
}

/* The handler that is registered first runs last. */
__attribute__((constructor)) static void prepare_ending(void) {
    if (is_checking() && !results_folder()) atexit(at_exit);
}

/* Only those that would kill the program. Where it has a handler, it ends by itself. */
static void catch_signals(void) {
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP, SIGABRT, SIGSEGV};
    for (size_t i = 0; i < sizeof SIGNALS / sizeof *SIGNALS; i++) {
        struct sigaction action;
        if (sigaction(SIGNALS[i], NULL, &action) != 0 || action.sa_handler != SIG_DFL) continue;
        action = (struct sigaction){.sa_handler = on_signal, .sa_flags = (int)SA_RESETHAND};
        sigaction(SIGNALS[i], &action, NULL);
    }
}

static void keep_verdict(char *text) {
    if (checking_process != getpid()) catch_signals();
    checking_process = getpid();
    Verdict *next = &verdicts[latest == verdicts];
    size_t length = 0;
    char *rest = NULL;
    for (const char *line = strtok_r(text, "\n", &rest); line && length < VERDICT_BYTES;
         line = strtok_r(NULL, "\n", &rest))
        length +=
            (size_t)snprintf(next->text + length, VERDICT_BYTES - length, "%srepack: %s\n", length ? "" : "\n", line);
    next->has_faults = findings.kind_count > 0;
    latest = next;
}

void publish_findings(void) {
    static locale_t plain; /* the program's own may write a decimal comma */
    if (!plain) plain = newlocale(LC_ALL_MASK, "C", NULL);
    const locale_t own = uselocale(plain);
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (stream) write_verdict(stream);
    if (!stream || fclose(stream) != 0) stop("out of memory");
    if (results_folder())
        replace_report(results_folder(), text);
    else
        keep_verdict(text);
    free(text);
    uselocale(own);
}
