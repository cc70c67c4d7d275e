// As much of JSON as load.c needs to read launches.json: objects, arrays, strings, whole numbers and truth values.
#ifndef JSON_H
#define JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct Json {
    const char *key;     // if it is a member of an object
    const char *text;    // if it is a string
    uint64_t number;     // 1 for true, and 0 for false
    struct Json *first;  // the first of an object's or an array's values
    struct Json *next;   // the value that follows this one there
} Json;

enum { JSON_DEEPEST = 64 };

static bool json_take(char **at, const char *token) {
    *at += strspn(*at, " \t\r\n");
    const bool is_there = strncmp(*at, token, strlen(token)) == 0;
    if (is_there) *at += strlen(token);
    return is_there;
}

// Ends the string in place. Of the escapes it knows only \" and \\, since the others stand for control characters.
static const char *json_string(char **at) {
    if (!json_take(at, "\"")) return NULL;
    char *start = *at, *end = start;
    for (; **at != '"'; ++*at) {
        const bool is_escape = **at == '\\';
        if (is_escape) ++*at;
        if (!**at || (is_escape && !strchr("\"\\", **at))) return NULL;
        *end++ = **at;
    }
    ++*at;
    *end = '\0';
    return start;
}

static bool json_value(char **at, Json *value, int depth);

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited
static bool json_members(char **at, Json *parent, bool have_keys, int depth) {
    const char *closer = have_keys ? "}" : "]";
    if (json_take(at, closer)) return true;
    Json **link = &parent->first;
    do {
        Json *member = *link = calloc(1, sizeof *member);
        if (!member) return false;
        if (have_keys) member->key = json_string(at);
        if (have_keys && !(member->key && json_take(at, ":"))) return false;
        if (!json_value(at, member, depth + 1)) return false;
        link = &member->next;
    } while (json_take(at, ","));
    return json_take(at, closer);
}

// Reads the text at `*at` into a `value` of zeros, which then points into that text. Nothing is ever freed.
// NOLINTNEXTLINE(misc-no-recursion): the depth is limited
static bool json_value(char **at, Json *value, int depth) {
    if (depth > JSON_DEEPEST) return false;
    if (json_take(at, "{")) return json_members(at, value, true, depth);
    if (json_take(at, "[")) return json_members(at, value, false, depth);
    value->number = json_take(at, "true");
    if (value->number || json_take(at, "false")) return true;
    if (**at >= '0' && **at <= '9') {
        value->number = strtoull(*at, at, 10);
        return true;
    }
    value->text = json_string(at);
    return value->text != NULL;
}

// Both look-ups give NULL where there is none.
static const Json *json_find(const Json *object, const char *key) {
    const Json *member = object->first;
    while (member && !(member->key && strcmp(member->key, key) == 0)) member = member->next;
    return member;
}

static const Json *json_at(const Json *array, uint64_t index) {
    const Json *member = array->first;
    for (; member && index; index--) member = member->next;
    return member;
}

#endif
