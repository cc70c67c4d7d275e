/* The far end of a link. The program that includes this defines PROGRAM and PROTOCOL first, and then handle_request. */
#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE /* or macOS would hide all else, such as the number of cores */
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The operating system ---- */

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>

static uint64_t nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (uint64_t)(1e9 * (double)ticks.QuadPart / (double)rate.QuadPart);
}

/* Returns the link, and sends whatever the driver prints to stderr instead. */
static FILE *take_stdout(void) {
    int link = _dup(1);
    if (link < 0) return NULL;
    if (_dup2(2, 1) < 0) return NULL;
    if (_setmode(0, _O_BINARY) < 0) return NULL;
    if (_setmode(link, _O_BINARY) < 0) return NULL;
    return _fdopen(link, "wb");
}
#else
#include <poll.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

/* sshd signals nobody when its client goes, and a program inside a hung driver never reads the end of stdin. */
static void *exit_with_link(void *link) {
    while (poll(link, 1, -1) < 1) continue;
    _Exit(1);
}

/* Returns the link, and sends whatever the driver prints to stderr instead. */
static FILE *take_stdout(void) {
    static struct pollfd link; /* with no events asked for, poll reports only errors and hang-ups */
    pthread_t watcher;
    link.fd = dup(1);
    if (link.fd < 0) return NULL;
    if (dup2(2, 1) < 0) return NULL;
    if (pthread_create(&watcher, NULL, exit_with_link, &link) != 0) return NULL;
    return fdopen(link.fd, "wb");
}
#endif

/* ---- Checksums ---- */

static inline uint32_t get32(const unsigned char *p) {
    return (uint32_t)p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
}
static inline uint64_t get64(const unsigned char *p) { return get32(p) | (uint64_t)get32(p + 4) << 32; }

static void put32(unsigned char *p, uint32_t value) {
    for (int i = 0; i < 4; i++) p[i] = (unsigned char)(value >> (8 * i));
}
static void put64(unsigned char *p, uint64_t value) {
    put32(p, (uint32_t)value);
    put32(p + 4, (uint32_t)(value >> 32));
}

static const uint64_t P1 = 0x9E3779B185EBCA87u, P2 = 0xC2B2AE3D27D4EB4Fu, P3 = 0x165667B19E3779F9u,
                      P4 = 0x85EBCA77C2B2AE63u, P5 = 0x27D4EB2F165667C5u;
static inline uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
static inline uint64_t mix(uint64_t lane, uint64_t word) { return rotate(lane + word * P2, 31) * P1; }

/* XXH64, as xxHash's specification defines it. */
static uint64_t checksum(const unsigned char *p, size_t length, uint64_t seed) {
    const unsigned char *end = p + length;
    uint64_t hash = seed + P5;
    if (length >= 32) {
        uint64_t a = seed + P1 + P2, b = seed + P2, c = seed, d = seed - P1;
        for (; end - p >= 32; p += 32) {
            a = mix(a, get64(p));
            b = mix(b, get64(p + 8));
            c = mix(c, get64(p + 16));
            d = mix(d, get64(p + 24));
        }
        const uint64_t lanes[] = {a, b, c, d};
        hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
        for (int i = 0; i < 4; i++) hash = (hash ^ mix(0, lanes[i])) * P1 + P4;
    }
    hash += length;
    for (; end - p >= 8; p += 8) hash = rotate(hash ^ mix(0, get64(p)), 27) * P1 + P4;
    for (; end - p >= 4; p += 4) hash = rotate(hash ^ (get32(p) * P1), 23) * P2 + P3;
    for (; p < end; p++) hash = rotate(hash ^ (*p * P5), 11) * P1;
    hash = (hash ^ (hash >> 33)) * P2;
    hash = (hash ^ (hash >> 29)) * P3;
    return hash ^ (hash >> 32);
}

/* ---- Frames ---- */

#define GREETING PROGRAM " protocol " PROTOCOL "\n"
#define PROBE_BYTES 260
#define MAX_PAYLOAD (1u << 20)
#define MAX_MESSAGE 1024
#define FIELD_COUNT 4

/* Where the parts of a header begin. The kind and the length are u32, and the rest u64. */
enum {
    AT_KIND = 0, AT_LENGTH = 4, AT_FIELDS = 8, AT_PAYLOAD_CHECKSUM = 40, AT_HEADER_CHECKSUM = 48, HEADER_BYTES = 56
};
enum { DONE = 64, FAILED, GARBLED }; /* the kinds of reply */

typedef struct {
    uint32_t kind;
    size_t length; /* of the payload */
    uint64_t fields[FIELD_COUNT];
} Request;

/* Whether the session outlasts a step. */
typedef enum { END_SESSION, GO_ON } Outcome;

static FILE *input, *output;
static uint64_t frames_in, frames_out; /* each seeds the checksum of the next header in its direction */
static unsigned char payload[MAX_PAYLOAD + 1]; /* the request's, then the reply's; one spare byte ends a string */

/* Sends the first `length` bytes of `payload`. */
static Outcome reply(uint32_t kind, uint64_t value, size_t length) {
    unsigned char header[HEADER_BYTES] = {0};
    put32(header + AT_KIND, kind);
    put32(header + AT_LENGTH, (uint32_t)length);
    put64(header + AT_FIELDS, value);
    put64(header + AT_FIELDS + 8, frames_in);
    put64(header + AT_PAYLOAD_CHECKSUM, checksum(payload, length, 0));
    put64(header + AT_HEADER_CHECKSUM, checksum(header, AT_HEADER_CHECKSUM, frames_out));
    frames_out++;
    fwrite(header, 1, sizeof header, output);
    fwrite(payload, 1, length, output);
    if (fflush(output) != 0) return END_SESSION;
    return kind == DONE ? GO_ON : END_SESSION;
}

/* A driver's errors are negative, and a reply's value is unsigned. */
static uint32_t without_sign(int32_t status) { return (uint32_t)-(int64_t)status; }

/* Ends the session with a message. `status` is the driver's, or 0. */
static Outcome stop(uint32_t kind, int32_t status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf((char *)payload, MAX_MESSAGE, format, arguments);
    va_end(arguments);
    return reply(kind, without_sign(status), strlen((char *)payload));
}

static Outcome refuse(const char *reason) { return stop(FAILED, 0, "%s", reason); }

/* Reads the next frame into `request` and `payload`. */
static Outcome receive(Request *request) {
    unsigned char header[HEADER_BYTES];
    if (fread(header, 1, sizeof header, input) < sizeof header) return END_SESSION;
    if (get64(header + AT_HEADER_CHECKSUM) != checksum(header, AT_HEADER_CHECKSUM, frames_in))
        return stop(GARBLED, 0, "a header's checksum is wrong");
    request->kind = get32(header + AT_KIND);
    request->length = get32(header + AT_LENGTH);
    for (int i = 0; i < FIELD_COUNT; i++) request->fields[i] = get64(header + AT_FIELDS + 8 * i);

    if (request->length > MAX_PAYLOAD) return refuse("a frame is too long");
    if (fread(payload, 1, request->length, input) < request->length) return END_SESSION;
    if (get64(header + AT_PAYLOAD_CHECKSUM) != checksum(payload, request->length, 0))
        return stop(GARBLED, 0, "a payload's checksum is wrong");
    payload[request->length] = 0;
    return GO_ON;
}

/* ---- The session ---- */

static Outcome handle_request(const Request *request);

/* The host tries the link with every byte value. Each goes back at once, in case a later one never comes. */
static void greet_and_echo_probe(void) {
    fputs(GREETING, output);
    if (fflush(output) != 0) return;
    for (int i = 0; i < PROBE_BYTES; i++) {
        const int byte = getc(input);
        if (byte == EOF) return;
        putc(byte, output);
        if (fflush(output) != 0) return;
    }
}

static void serve(void) {
    greet_and_echo_probe();
    for (;;) {
        Request request = {0};
        if (receive(&request) == END_SESSION) break;
        if (handle_request(&request) == END_SESSION) break;
        frames_in++;
    }
    /* adbd may drop the last reply if it cannot deliver the requests that are still on their way. */
    while (fread(payload, 1, MAX_PAYLOAD, input) > 0) continue;
}

/* Serves the host over stdin and stdout. It returns only if it cannot start. */
static int run_session(void) {
    input = stdin;
    output = take_stdout();
    if (!output) {
        perror(PROGRAM ": cannot take over stdout");
        return 1;
    }
    setvbuf(stdout, NULL, _IONBF, 0); /* a driver's last words must not die in a buffer */
    setvbuf(stderr, NULL, _IONBF, 0);
    serve();
    _Exit(0); /* drivers' exit handlers may wait for the queue */
}
