"""Extracts the whole final answer from a text. math-verify's search would accept any fragment that it can parse."""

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
# Applied in order. They leave only words and the LaTeX that math-verify parses correctly.
REWRITES: dict[str, Any] = {
    r"(?<=\w)\*\*(?=\d)": "^",
    r"<=|>=|(?<= )!=": lambda sign: {"<": r"\le ", ">": r"\ge ", "!": r"\ne "}[sign[0][0]],
    r"\*\*|`|<<[^<>]{1,80}>>|\\(?:left|right)\b|\^\\circ|\^\{\\circ\}": "",
    # Removes a unit after a value. Keeps a variable, a.m. or p.m., and the "or" before a second answer.
    r"(?<=[\d}]|\\pi) ?\\(?:text|mathrm|mbox)\{(?! ?(?:or\b|and\b|[ap]\.m|[eixy] ?\}))[^{}\d]{1,40}\}"
    r"(?:\^[23]|\^\{[23]\})?(?= ?(?:[,.}\n<]|\\text|\p{L}{2}|$))": "",
    r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox) ?\{([^{}]*+)\}": r" \1 ",
    r"(?<![a-zA-Z\\])(?=(?:sin|cos|tan|log|ln|exp|pi)\b)": r"\\",
    r"(?<=\d)[eE]\+?(-?)0*(\d{1,3})\b": r"\\cdot 10^{\1\2}",  # math-verify reads 1e-05 as e - 5.
    r"(?<=\d) (\d{1,9})/(\d{1,9})": r"\\frac{\1}{\2}",  # math-verify reads 1 1/2 as 1.
    r"(?<=(?<![\w^])\d{1,30}|\))(?=\([-\d])|(?<=\d) x (?=\d)": r"\\cdot ",  # math-verify reads 3(4) as 7.
    r"[ ~]++": " ",
    r" (?=\^)": "",
}
UNIT = r"(?<=[\d}][ ]?)(?:[cmk]m|[km]g|m[lL]|ft|lbs?|mph|[kMGT]B|st|nd|rd|th)\b(?:\^[23])?"
# The words after a value, as in "18 eggs a day". Letters with no vowel, as in 2 xy, are a product.
WORDS_AFTER = rf"{UNIT}|(?<=[\d}}%]) (?!{OR}\b|and\b)(?=\p{{L}}*[aeiou])\p{{L}}{{3,}}+(?: \p{{L}}++)*+(?=\.?$|,| or )"
# A separate word. Letters at the end of a formula, as in \pi rh or x + yz, do not match.
WORD = regex.compile(
    r"(?<![^\s(])(?!(?<=(?:[-+*/=}]|\\[a-z]{2,6}) )\p{L}{2,3}\b)\p{L}{2,}+(?=[,.:]?(?:$|\n| (?![-+*/=] )))"
    r"|(?<=[-/])(?=\p{L}*[aeiou])\p{L}{3,}+(?![({])"  # As in a 60-year-old, or 5/day.
)
PROSE = regex.compile(
    r"""
    \\(?:begin|end|mathbb|operatorname)\{\w+\} (*SKIP)(*FAIL)
    | (?:\\[a-zA-Z]++|sqrt) (*SKIP)(*FAIL)
    | UNIT
    | (?<=[-+*/=]\ ?|[\d}^_{]) (?!of|to|the|old|day) [a-z]{2,3} \b (*SKIP)(*FAIL)  # A product, as in x + yz,
    | [a-z]{2,3} (?=[\^_}] | \ ?[+*] | \ -\  | [-/]\d) (*SKIP)(*FAIL)  # or in xy + z.
    | (?:\b[A-Z]-)? \p{L}[\p{L}']++ (?:\^[23])? | \b[aI](?=\ \p{L}{2}|\ \d)  # A word.
    | </?[a-z]{1,9}> | [-=]> | [\n?;] | [.:!](?!\S)
    """.replace("UNIT", UNIT),
    regex.VERBOSE,
)
HAS_VALUE = regex.compile(r"\d|\\(?:pi|infty|frac|sqrt|emptyset)")
# A calculation outside \boxed{} does not count as an answer, because it may only repeat the question.
CALCULATION = regex.compile(r"[\d.( ]++(?:(?:[-+*]|\\times|\\cdot|\\div)[\d.() ]++)++")
BRACE = regex.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
TAGGED = regex.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
# The text between answers that are offered side by side, such as a comma or "or".
JOINER = regex.compile(rf"(?:[\s,;.?]|(?:{OR}|and)\b|[a-z] ?=)*+")
NOUN = regex.compile(r" \p{L}++|")
BEFORE_WORDS = regex.compile(r"(?ri)\bis\b|\banswer:|\n")

# The start and the end of an answer in a text, and the answer.
Span = tuple[int, int, str]


def final_answer(text: str, gold: str | None = None) -> str:
    """The final answer in `text`. Answers that are offered side by side become a list, so guessing earns nothing.

    When `text` is a completion, pass the expected answer as `gold`. It decides whether to look for a value, a list of
    values, or words.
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
            if start[0] != "{" and (not boxes or boxes[-1][1] <= start.start()):  # If boxes nest, keep the inner box.
                boxes.append((start.start(), brace.end(), text[start.end() : brace.start()]))
    return _listed([_whole(box) for box in _last_together(boxes, text)])


def _whole(answer: str) -> str:
    """Clean up a text that holds nothing but an answer, and remove its units."""
    answer = regex.sub(WORDS_AFTER, "", _bare(answer))
    if HAS_VALUE.search(answer):
        answer = regex.sub(rf",?(?: (?:{OR}|and)\b)++ ", ", ", answer)
    return _with_plain_numbers(answer.strip())


def _unmarked(text: str, gold: str | None) -> str:
    # A single word does not make an expected answer such as "June 20" a sentence.
    whole = _whole(text)
    is_sentence = WORD.search(text) if gold is not None or "=" in text else len(WORD.findall(whole)) > 1
    if not is_sentence and "\n" not in text.strip():
        return "" if gold not in (None, whole) and CALCULATION.fullmatch(whole) else whole
    if (gold is None or (HAS_VALUE.search(gold) and not WORD.search(gold))) and (formulas := _formulas(text)):
        if gold not in (None, formulas[-1][2]) and CALCULATION.fullmatch(formulas[-1][2]):
            return ""
        if (
            gold is not None and ", " not in gold
        ):  # One value is expected, so "and" or a full stop does not form a list.
            text = regex.sub(r"[.\n]|\band\b", lambda part: "&" * len(part[0]), text)
        return _listed(_last_together(formulas, text))
    before = BEFORE_WORDS.search(text := text.rstrip())
    return _bare(text[before.end() if before else 0 :])


def _formulas(text: str) -> list[Span]:
    """The maximal spans of `text` that hold a value and no prose."""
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
    """Strip the dashes and brackets that belong to the sentence around a formula."""
    formula = regex.sub(r"^(?:[ *=)\]/,]|- )++", "", formula).rstrip(" -*/=([,")
    extra = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    return _with_plain_numbers(formula.lstrip("([") if extra > 0 else formula.rstrip(")]") if extra else formula)


def _with_plain_numbers(formula: str) -> str:
    """Remove thousands separators, so that commas only separate entries. In brackets, [1,100] stays two numbers."""
    pair = r"(?:[(\[]|\\\{)(?:[^,()\[\]]|,(?! )){1,200}?(?:[)\]]|\\\})(*SKIP)(*FAIL)"
    formula = regex.sub(rf"{pair}|(?<![\d_^])(?:{DIGITS})", lambda number: regex.sub("[, ]", "", number[0]), formula)
    return regex.sub(r"(?<=(?<![\w^]|frac )\d{1,30}) (?=\d)", ", ", formula)  # math-verify reads 3 4 as 7.


def _listed(answers: list[str]) -> str:
    return ", ".join(dict.fromkeys(answers))


def _bare(text: str) -> str:
    return " ".join(text.split()).strip("*:").removesuffix(".").strip()
