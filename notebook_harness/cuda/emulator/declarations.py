"""What a kernel's source text says about tracing unset variables. Either test here may say yes in error."""

import re
from collections.abc import Iterator

_SKIPPED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|^[ \t]*#[ \t]*(?!define)[^\n]*', re.DOTALL | re.MULTILINE
)
_NESTED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|<[^<>=;]*>")
_SCOPE = re.compile(r"\b(struct|class|union|enum|namespace|extern)\b(alignas\(\w+\)|[^()])*$")
_NO_VARIABLE = re.compile(r"\b(return|goto|throw|delete|using|typedef|struct|class|else|do|static|extern|__shared__)\b")
#: `type name`, and then perhaps `= value` or more names.
_DECLARATION = re.compile(r"[\w:]+(?:[\s*]+[\w:]+)*[\s*]+(\w+\s*(?:[=,@].*)?)", re.DOTALL)
_RETURN, _SURE_RETURN = re.compile(r"\breturn\b\s*\S"), re.compile(r"\s*(else\s+|default\s*:\s*)?return\b")
_LAMBDA = re.compile(r"\[[\w\s&=,*]*\]\s*(\(|$)")
_NAN = re.compile(r"(?<![a-z])nanf?\s*\(|quiet_NaN|CUDART_NAN|/\s*0\.?0*f?\b(?!\.)|0x7f(?:c|f8)00", re.IGNORECASE)


def makes_nan(text: str) -> bool:
    """Whether it may ask for the NaN that the compiler also puts in place of arithmetic on an unset variable."""
    return bool(_NAN.search(text))


def declares_unset(text: str, lines_with_code: set[int]) -> bool:
    """Whether a variable has no initial value, in a function that has code on those lines or may be inlined."""
    return any(
        "__device__" in head or not lines_with_code.isdisjoint(lines) for head, lines in _functions_with_one(text)
    )


def _functions_with_one(text: str) -> Iterator[tuple[str, range]]:
    """The head and the lines of each function that declares such a variable, or may end without giving its result."""
    text = _SKIPPED.sub(lambda match: "\n" * match[0].count("\n"), text).replace("\\\n", " \n")
    line, first, head, depth, found = 1, 0, "", 0, False
    openings, falls_off = list[str](), False
    for statement, ending in re.findall(r"([^;{}]*)([;{}]|$)", text):
        line += statement.count("\n")
        found |= ending == ";" and (depth > 0 or "#" in statement) and _leaves_one_unset(statement)
        if ending == ";" and (falls_off or _RETURN.search(statement)) and not any(map(_LAMBDA.search, openings)):
            is_last_way_out = all(opening.strip() == "else" for opening in openings)
            falls_off = depth > 0 and not (_SURE_RETURN.match(statement) and is_last_way_out)
        if ending == "{" and depth:
            depth += 1
            openings.append(statement)
        elif ending == "{" and not _SCOPE.search(statement):
            first, head, depth = line, statement, 1
        elif ending == "}" and depth:
            depth -= 1
            del openings[-1:]
            if (found or falls_off) and not depth:
                yield head, range(first, line + 1)
                found = falls_off = False


def _leaves_one_unset(statement: str) -> bool:
    plain = re.sub(r"^\s*(for\s*\(|#\s*define\s+\w+(\([^()]*\))?)", "", statement)
    # Brackets go, and parentheses leave a mark, since they may hold an initial value.
    while plain != (plain := _NESTED.sub(lambda match: " @" if match[0][0] == "(" else " ", plain)):
        pass
    plain = re.sub(r"\b(alignas|__align__|decltype)\s*@", "type ", plain).strip()
    declaration = None if _NO_VARIABLE.search(plain) else _DECLARATION.fullmatch(plain)
    return declaration is not None and any(re.fullmatch(r"[\s*]*\w+\s*", name) for name in declaration[1].split(","))
