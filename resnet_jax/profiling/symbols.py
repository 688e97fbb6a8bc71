"""A kernel's own name, without the types of its result, its template and its arguments."""

import re

_LAUNCHER = re.compile(r"(device_)?kernel\d*|kentry", re.I)
"""CUTLASS, cuDNN and Composable Kernel run the class that is such a function's first argument."""
_NOISE = re.compile(r"\(anonymous namespace\)::|<unnamed>::")
_TOKEN = re.compile(r"[<>(),]|[^<>(),]+")
_MANGLED_SCOPE = re.compile(r"_ZL?N?|IN?(S[0-9A-Z]*_)?")
_LENGTH = re.compile(r"L?(\d{1,4})")


def own_names(symbol: str) -> list[str]:
    """The most telling first: a function's name comes before that with its namespaces."""
    function, argument = (_mangled if symbol.startswith("_Z") else _demangled)(symbol)
    launches = _LAUNCHER.fullmatch(function.rpartition("::")[2])
    names = [argument, function] if launches else [function]
    return [part for name in names for part in (name.rpartition("::")[2], name)]


def _demangled(symbol: str) -> tuple[str, str]:
    """The qualified names of the function and of its first template argument."""
    function, argument, depth, in_first = "", "", 0, False
    for token in _TOKEN.findall(_NOISE.sub("", symbol)):
        if token == "(" and not depth and function:
            break
        if token in ("<", "("):
            in_first = not depth
            depth += 1
        elif token in (">", ")"):
            depth = max(depth - 1, 0)
        elif not depth and token.strip():
            follows_a_type = " " in token.rstrip()  # as in `enable_if<true>::type name`
            function, argument = (token if follows_a_type else function + token), ""
        elif in_first:
            argument, in_first = token, False
    return function.strip().removeprefix("void "), argument.strip()


def _mangled(symbol: str) -> tuple[str, str]:
    """The same, in the Itanium ABI's form, in which a profiler leaves names that are too long."""
    names, at = ["", ""], 0
    for number in range(2):
        if not (scope := _MANGLED_SCOPE.match(symbol, at)):
            break
        parts, at = [], scope.end()
        while length := _LENGTH.match(symbol, at):
            at = length.end() + int(length[1])
            parts.append(symbol[length.end() : at])
        names[number] = "::".join(parts)
    return names[0], names[1]
