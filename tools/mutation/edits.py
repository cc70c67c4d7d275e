"""The mechanical edits that can be made to a program. They know syntax only, so some will not compile."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mutation.live_code import Token, live_definitions

# Rounds to f16's precision and range, on devices without that type too. It goes before every OpenCL mutant.
OPENCL_PREAMBLE = """\
#define F16_UNIT(v) (max(ilogb(v), -14) - 10)
#define THROUGH_F16(v) clamp(ldexp(rint(ldexp(v, -F16_UNIT(v))), F16_UNIT(v)), -65504.0f, 65504.0f)
"""
_OPERATORS = {
    "+": ["-"],
    "-": ["+"],
    "*": ["+", "/"],
    "/": ["*", "%"],
    "%": ["/"],
    "<<": [">>"],
    ">>": ["<<"],
    "&": ["|"],
    "|": ["&", "^"],
    "^": ["|"],
    "&&": ["||"],
    "||": ["&&"],
    "==": ["!="],
    "!=": ["=="],
    "+=": ["-=", "="],
    "-=": ["+=", "="],
    "|=": ["&=", "="],
}
_COMPARISONS = {"<": ["<=", "+ 1 <"], "<=": ["<"], ">": [">="], ">=": [">", "+ 1 >="], "==": [">=", "<="]}
_EXTREMES = {"min": "max", "max": "min", "fmin": "fmax", "fmax": "fmin"}
_FUNCTIONS = {"rint": "trunc", "round": "trunc", "fabs": "", "atomic_inc": "atomic_dec", "atomic_dec": "atomic_inc"}
_LANES = {"x": "y", "y": "x", "z": "w", "w": "z", "lo": "hi", "hi": "lo", "even": "odd", "odd": "even"}
_NARROWER = {"uint": ["ushort", "uchar"], "Index": ["ushort", "uchar"], "int": ["short", "char"], "ushort": ["uchar"]}
_ATTRIBUTES = {"__attribute__", "_Pragma", "group", "binding", "workgroup_size", "builtin"}
_FLOAT_NAME = re.compile(r"\b(?:float\d*|Fragment) (?:\*restrict |\*)?(\w+)")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


class Edit(NamedTuple):
    kind: str
    start: int
    end: int
    text: str  # takes the place of source[start:end]


def _closing(tokens: Sequence[Token], opening: int) -> int:
    depth = 0
    for index in range(opening, len(tokens)):
        depth += (tokens[index].text in _OPENING) - (tokens[index].text in _CLOSING)
        if not depth:
            return index
    return len(tokens) - 1


def _next_outside_brackets(tokens: Sequence[Token], index: int, wanted: Sequence[str]) -> int:
    while index < len(tokens) and tokens[index].text not in wanted:
        index = _closing(tokens, index) + 1 if tokens[index].text in _OPENING else index + 1
    return index


def _without_attributes(tokens: Sequence[Token]) -> Iterator[Token]:
    index = 0
    while index < len(tokens):
        if tokens[index].text in _ATTRIBUTES and tokens[index + 1].text == "(":
            index = _closing(tokens, index + 1)
        else:
            yield tokens[index]
        index += 1


def _other_numbers(text: str) -> list[str]:
    is_hex = text.startswith("0x")
    if "." in text or ("p" if is_hex else "e") in text:
        digits = text.removesuffix("f")
        value = float.fromhex(digits) if is_hex else float(digits)
        others = [value + 1, value * 2, value / 2, value * 1.01]
        return [f"{other!r}{text[len(digits) :]}" for other in others if other != value]
    digits = text.removesuffix("u")
    number, suffix = int(digits, 0), text[len(digits) :]
    if is_hex and number:
        lowest_bit, highest_bit = number & -number, 1 << number.bit_length() - 1
        return [f"{other:#x}{suffix}" for other in sorted({number ^ 1, number ^ lowest_bit, number ^ highest_bit})]
    return [f"{other}{suffix}" for other in sorted({number - 1, number + 1, number * 2, number // 2} - {number, -1})]


def _token_edits(source: str, tokens: Sequence[Token]) -> Iterator[Edit]:
    for index, token in enumerate(tokens):
        text = token.text
        others: list[tuple[str, str]] = []
        # Spaces on both sides tell a binary operator from a pointer, a sign and a template's bracket.
        if source[token.start - 1].isspace() and source[token.end].isspace():
            others += [("operator", other) for other in _OPERATORS.get(text, ())]
            others += [("bound", other) for other in _COMPARISONS.get(text, ())]
        elif text in ("!", "-"):
            others.append(("operator", ""))
        if text[0].isdigit():
            others += [("constant", other) for other in _other_numbers(text)]
        elif text in ("true", "false"):
            others.append(("constant", "false" if text == "true" else "true"))
        elif text in _LANES and source[token.start - 1] == ".":
            others.append(("operator", _LANES[text]))
        elif text in _FUNCTIONS:
            others.append(("operator", _FUNCTIONS[text]))
        elif text in _EXTREMES and source[token.end] == "(":
            others.append(("bound", _EXTREMES[text]))
            end = tokens[_closing(tokens, index + 1)]
            yield from (Edit("bound", end.start, end.end, f" {sign} 1)") for sign in "+-")
        yield from (Edit(kind, token.start, token.end, other) for kind, other in others)


def _dropped_statements(tokens: Sequence[Token]) -> Iterator[Edit]:
    """All but declarations and the return of a value, without which nothing would compile."""
    words = [token.text for token in tokens]
    # Braces without a semicolon hold an initialiser.
    has_statements = "{" in words and ";" in words and words[0] not in ("typedef", "struct")
    index = words.index("{") if has_statements else len(words)
    while index < len(words):
        word = words[index]
        if word in ("{", "}", ";", "do", "else", "UNROLL") or word.startswith("FOR_EACH_"):
            index += 1
        elif word in ("if", "for", "while"):
            in_brackets = words[index + 1] == "("
            index = _closing(tokens, index + 1) + 1 if in_brackets else _next_outside_brackets(tokens, index, "{")
        else:
            end = _next_outside_brackets(tokens, index, ";")
            declares = word.isidentifier() and words[index + 1].isidentifier()
            if not declares and (word != "return" or end == index + 1):
                yield Edit("statement", tokens[index].start, tokens[end].start, "")
            index = end


def _assigned_values(tokens: Sequence[Token]) -> Iterator[tuple[str, int, int]]:
    """The name that gets a value, and where the value starts and ends."""
    name, depth = "", 0
    for index, token in enumerate(tokens):
        depth += (token.text == "[") - (token.text == "]")
        if token.text.isidentifier() and not depth:
            name = token.text
        elif token.text in ("=", "+=", "-=") and tokens[index + 1].text != "{":
            end = _next_outside_brackets(tokens, index + 1, ",;)")
            yield name, tokens[index + 1].start, tokens[end - 1].end


def _opencl_narrowings(source: str, tokens: Sequence[Token]) -> Iterator[Edit]:
    for token in tokens:
        if not source.startswith(" *", token.end):
            yield from (Edit("narrowing", token.start, token.end, other) for other in _NARROWER.get(token.text, ()))
    floats = set(_FLOAT_NAME.findall(source))
    for name, start, end in _assigned_values(tokens):
        if name in floats:
            yield Edit("narrowing", start, end, f"THROUGH_F16(({source[start:end]}))")


def _wgsl_narrowings(source: str, tokens: Sequence[Token]) -> Iterator[Edit]:
    """WGSL has no narrow types and rarely names any, so values are cut instead, and the compiler says which fit."""
    for _, start, end in _assigned_values(tokens):
        value = source[start:end]
        for narrowed in (f"quantizeToF16({value})", f"({value}) % 256u", f"({value}) % 65536u"):
            yield Edit("narrowing", start, end, narrowed)


def possible_edits(source: str, entry: str, api: str) -> Iterator[Edit]:
    narrowings = {"opencl": _opencl_narrowings, "vulkan": _wgsl_narrowings}[api]
    for definition in live_definitions(source, entry):
        tokens = list(_without_attributes(definition.tokens))
        yield from _token_edits(source, tokens)
        yield from _dropped_statements(tokens)
        yield from narrowings(source, tokens)
