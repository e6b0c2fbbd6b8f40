"""Cuts the answer out of a text, whole. math-verify's own search would take any piece of it that it can read."""

from typing import Any

import regex

from grpo_lightning.rewards.text import DIGITS, OR, respelled

SIGNS = str.maketrans(
    {
        "√": r"\sqrt",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≈": r"\approx ",
        "²": "^2",
        "³": "^3",
        "°": "",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)
# In this order, to leave only words and the LaTeX that math-verify reads rightly.
REWRITES: dict[str, Any] = {
    r"(?<=\w)\*\*(?=\d)": "^",
    r"<=|>=|(?<= )!=": lambda sign: {"<": r"\le ", ">": r"\ge ", "!": r"\ne "}[sign[0][0]],
    r"\*\*|`|<<[^<>]{1,80}>>|\\(?:left|right)\b|\^\\circ|\^\{\\circ\}": "",
    r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox) ?\{([^{}]*+)\}": r" \1 ",
    r"(?<![a-zA-Z\\])(?=(?:sin|cos|tan|log|ln|exp|pi)\b)": r"\\",
    r"(?<=\d)[eE]\+?(-?)0*(\d{1,3})\b": r"\\cdot 10^{\1\2}",  # It would read 1e-05 as e - 5,
    r"(?<=\d) (\d{1,9})/(\d{1,9})": r"\\frac{\1}{\2}",  # 1 1/2 as 1,
    r"(?<=(?<![\w^])\d{1,30}|\))(?=\([-\d])|(?<=\d) x (?=\d)": r"\\cdot ",  # and 3(4) as 7.
    r"[ ~]++": " ",
    r" (?=\^)": "",
}
PROSE = regex.compile(
    r"""
    \\(?:begin|end|mathbb|operatorname)\{\w+\} (*SKIP)(*FAIL)
    | (?:\\[a-zA-Z]++|sqrt) (*SKIP)(*FAIL)
    | (?<=[\d}]\ ?) (?:[cmk]m|[km]g|m[lL]|ft|lbs?|mph|st|nd|rd|th) \b (?:\^[23])?  # A unit.
    | (?<=[-+*/=]\ ?|[\d}^_{]) (?!of|to|the|old|day) [a-z]{2,3} \b (*SKIP)(*FAIL)  # A product, as in x + yz,
    | [a-z]{2,3} (?=[\^_}] | \ ?[+*] | \ -\ ) (*SKIP)(*FAIL)  # or in xy + z.
    | (?:\b[A-Z]-)? \p{L}[\p{L}']++ (?:\^[23])? | \b[aI](?=\ \p{L}{2}|\ \d)  # A word.
    | </?[a-z]{1,9}> | [-=]> | [\n?;] | [.:!](?!\S)
    """,
    regex.VERBOSE,
)
HAS_VALUE = regex.compile(r"\d|\\(?:pi|infty|frac|sqrt|emptyset)")
CALCULATION = regex.compile(r"[\d.( ]++(?:(?:[-+*]|\\times|\\cdot|\\div)[\d.() ]++)++")
BRACE = regex.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
TAGGED = regex.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
# What stands between answers that are offered side by side.
JOINER = regex.compile(rf"(?:[\s,;.?]|(?:{OR}|and)\b|[a-z] ?=)*+")
NOUN = regex.compile(r" \p{L}++|")
BEFORE_WORDS = regex.compile(r"(?ri)\bis\b|\banswer:|\n")

# The start and the end of an answer in a text, and the answer.
Span = tuple[int, int, str]


def final_answer(text: str, gold: str | None = None) -> str:
    """Several that are offered side by side become a list, so that no guess among them is paid.

    For a completion, the `gold` answer says whether to look for a value, a list of values, or words.
    """
    text = respelled(text.translate(SIGNS))
    for pattern, replacement in REWRITES.items():
        text = regex.sub(pattern, replacement, text)
    if tags := [(tag.start(), tag.end(), tag[1]) for tag in TAGGED.finditer(text)]:
        return _listed([_boxed(inner) or _unmarked(inner, gold) for inner in _last_together(tags, text)])
    _, hashes, result = text.rstrip().rpartition("\n")[2].rpartition("####")
    return _boxed(text) or _unmarked(result if hashes else text, gold)


def _boxed(text: str) -> str:
    boxes: list[Span] = []
    opened = []
    for brace in BRACE.finditer(text):
        if brace[0] == "{" or len(brace[0]) > 2:
            opened.append(brace)
        elif brace[0] == "}" and opened:
            start = opened.pop()
            if start[0] != "{" and (not boxes or boxes[-1][1] <= start.start()):  # Of nested boxes, the inner one.
                boxes.append((start.start(), brace.end(), text[start.end() : brace.start()]))
    # Every formula in a box is offered, whichever words stand between them.
    return _listed([_listed([own for *_, own in _formulas(box)]) or _bare(box) for box in _last_together(boxes, text)])


def _unmarked(text: str, gold: str | None) -> str:
    if (gold is None or HAS_VALUE.search(gold)) and (formulas := _formulas(text)):
        if gold is not None and formulas[-1][2] != gold and CALCULATION.fullmatch(formulas[-1][2]):
            return ""  # It may only repeat the question.
        if gold is not None and ", " not in gold:  # Then values that only follow each other are no list.
            text = regex.sub(r"[.\n]|\band\b", lambda part: "&" * len(part[0]), text)
        return _listed(_last_together(formulas, text))
    before = BEFORE_WORDS.search(text := text.rstrip())
    return _bare(text[before.end() if before else 0 :])


def _formulas(text: str) -> list[Span]:
    """Each longest stretch that holds a value and no prose."""
    masked = PROSE.sub(lambda prose: "\0" * len(prose[0]), text)
    stretches = regex.finditer(r"[^\0 ,](?:[ ,]*+[^\0 ,])*+", masked)
    return [(one.start(), one.end(), _trimmed(one[0])) for one in stretches if HAS_VALUE.search(one[0])]


def _last_together(answers: list[Span], text: str) -> list[str]:
    if not answers:
        return []
    first, noun = len(answers) - 1, NOUN.match(text, answers[-1][1])[0]  # As in "3 eggs or 4 eggs".
    while first and JOINER.fullmatch(text[answers[first - 1][1] : answers[first][0]].removeprefix(f"{noun} or")):
        first -= 1
    return [answer for *_, answer in answers[first:]]


def _trimmed(formula: str) -> str:
    """Without the dashes and brackets of the sentence around it, and with commas only between the entries of a list."""
    formula = regex.sub(r"^(?:[ *=)\]/,]|- )++", "", formula).rstrip(" -*/=([,")
    extra = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    formula = formula.lstrip("([") if extra > 0 else formula.rstrip(")]") if extra else formula
    if ", " in formula or not regex.search(r"[(\[]|\\\{", formula):  # In brackets, [1,100] is two numbers.
        formula = regex.sub(rf"(?<![\d_^]){DIGITS}", lambda number: regex.sub("[, ]", "", number[0]), formula)
    return regex.sub(r"(?<=(?<![\w^]|frac )\d{1,30}) (?=\d)", ", ", formula)  # It would add 3 4 up.


def _listed(answers: list[str]) -> str:
    return ", ".join(dict.fromkeys(answers))


def _bare(text: str) -> str:
    return " ".join(text.split()).strip("*:").removesuffix(".").strip()
