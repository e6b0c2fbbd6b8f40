"""Finding the answer in a text. math-verify's own search would take any piece of it that it can read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import regex

from grpo_lightning.rewards.text import DIGITS, OR, UNSIGNED, respelled

# No answer is longer, and the patterns that take one apart need not be linear.
LONGEST_FORMULA = 1000

# Each unit with its other names. math-verify's own list would cut 2ab to 2, and finds 5 cm equal to 5 km.
UNITS = (
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "km|kilomet(?:er|re)s?", "m|met(?:er|re)s?"),
    *("inch(?:es)?", "ft|f(?:oo|ee)t", "yds?|yards?", "mi|miles?", "mg", "kg|kilograms?", "g|grams?", "lbs?|pounds?"),
    *("oz|ounces?", "m[lL]", "[lL]|lit(?:er|re)s?", "s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?"),
    *("weeks?", "months?", "years?", "dollars?", "cents?", "thousand", "million", "billion"),
    *(r"a\.m\.?|am|AM", r"p\.m\.?|pm|PM"),
)
UNIT = rf"(?:{'|'.join(UNITS)}|in|units?|mph|st|nd|rd|th|[kKMGT]B|[kM]?Hz|kWh?|\\Omega|[CFJKNVWk])(?![a-zA-Z])"
POWER_OR_RATE = r"(?: ?\^(?:[23]|\{[23]\})| ?/ ?[a-z]{1,9})"
SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
COMMANDS = {"√": r"\sqrt", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx "}
COMMANDS |= {"÷": r"\div ", "·": r"\cdot ", "∈": r"\in ", "\N{UNION}": r"\cup "}
COMMANDS |= {"<=": r"\le ", ">=": r"\ge ", "!=": r"\ne ", "≠": r"\ne "}
SPELLINGS = {
    regex.compile(r"<<[^<>]{1,80}>>|\\(?:left|right|displaystyle|bf|rm)\b"): "",
    regex.compile(r"\^(?:\\circ|\{\\circ\})|°| degrees?\b"): "",
    regex.compile(r"\^\{(?:\\(?:text|mathrm)\{(?:st|nd|rd|th)\}|st|nd|rd|th)\}"): "",
    regex.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*+)\}"): r" \1 ",
    regex.compile(r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?==)"): "",
    regex.compile(r"(?<=[\d)]|\b[a-z])\*\*(?=[\d(])"): "^",
    regex.compile(r"\*\*|`"): "",
    regex.compile(r"[-=]>|\\(?:Rightarrow|implies)\b"): "\n",
    regex.compile(r"(?<![a-zA-Z\\])(?=(?:sqrt|sin|cos|tan|log|ln|exp|(?<!of )pi)(?![a-zA-Z]))"): r"\\",
    regex.compile(r"(?<=\d) x (?=\d)"): r" \\times ",
    regex.compile(r" ?\bpercent\b"): "%",
    regex.compile(r"√(\d++|[a-z])"): r"√{\1}",
    regex.compile(r"⁻?[⁰¹²³⁴-⁹]++"): lambda power: f"^{{{power[0].translate(SUPERSCRIPTS)}}}",
    regex.compile(r"[√π∞±≤≥≠≈÷·∈\N{UNION}]|[<>]=|(?<=[a-z ])!="): lambda sign: COMMANDS[sign[0]],
    regex.compile(r"(?:~| )++"): " ",
}

# A formula in prose is a run of these: numbers, commands and operators, punctuation that is not the sentence's, single
# letters, and a few letters that stand by an operator and are no word.
PARTS = (
    UNSIGNED,
    r"\\(?:begin|end|operatorname|mathbb)\{\w{1,20}\}|\\[a-zA-Z]++|\\[{}\\%]|[-+*/^_=<>%&(){}\[\]]",
    r"(?<=\d)[:,](?=\d)|(?<=\d)\.(?=\\)|!(?=[})/])|,(?=[^(\[\n]{1,80}?(?:[)\]]|\\\}))",
    r"(?<![a-zA-Z'\N{RIGHT SINGLE QUOTATION MARK}])(?![aAI] (?:[a-zA-Z]{2}|\d))[a-zA-Z]"
    r"(?![a-zA-Z']|\.[a-z]|-[a-z]{4}|&[A-Z])",
    r"\|[a-z](?![a-z])[^|\n]{0,20}\|",
    rf"(?<![a-zA-Z])(?!{UNIT}|(?:is|of|to|or|so|be|as|it|and|the|are|was|per|for|old)\b)"
    r"(?:(?<=[\d})^_]|[-+*={] ?|\\(?:pi|cdot) )[a-zA-Z]{2,3}(?![a-zA-Z])|[a-zA-Z]{2,4}(?=[\^_}]| ?\+| - ))",
)
PART = f"(?:{'|'.join(PARTS)})"
FORMULA = regex.compile(
    rf"(?!(?<=\w)-){PART}(?:(?: (?!(?<=(?<![_^])\d )\d))?{PART}){{0,{LONGEST_FORMULA}}}+"
    rf"(?:(?<![-/]) ?{UNIT}{POWER_OR_RATE}*+)?",
    regex.ASCII,
)
HAS_VALUE = regex.compile(r"\d|\\(?:pi|infty|frac|sqrt|emptyset)")
JOINER = regex.compile(rf"(?:[\s,;.?()]|(?:{OR}|and)\b|[a-z](?:_\{{?\d\}}?)? ?=)*+")
BOX = regex.compile(r"(?s)[^{]*+\{(.*)\}")
TAGGED = regex.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
NOUN = regex.compile(r" \p{L}{1,20}|")
# What comes before an answer in words, the surest first. Each is searched for from the end.
LEAD_INS = regex.compile(r"(?ri)\banswer(?: is\b|[* ]{0,3}:)"), regex.compile(r"(?r)\bis\b|\n")
CHOICE = regex.compile(r"\(? ?(?P<letter>[A-E]) ?(?:(?:\)|[.:](?= ))[.:]? ?(?![-+*/^,]\D|or\b|and\b)(?P<rest>.*))?")
ANOTHER_CHOICE = regex.compile(r"^[A-E]\b|\b[A-E]\)|\b(?:or|and) [A-E]\b")
IN_BASE = regex.compile(r"(\d[\dA-F.]*)_\{?(\d+)\}?")
LAST_UNIT = regex.compile(rf"(?<=[\d}}]|\\pi)(?P<space> ?)(?P<name>{UNIT}){POWER_OR_RATE}*(?=, |$)")
VARIABLE = regex.compile(r"(?<![\\a-z])[a-z]")


class Answer(NamedTuple):
    r"""`(B) 12 \text{ cm}` has all three parts. A part that is not written is no text."""

    choice: str
    formula: str
    unit: str


def final_answer(text: str, gold: str | None = None) -> tuple[str, bool]:
    """The answer in a text, and whether it was marked as one. Several that are offered side by side become a list.

    Args:
        text: A completion without its thinking, or a cell of the `answer` column.
        gold: For a completion, the final answer of its cell. That says whether to look for words, a list or a value.
    """
    text = respelled(text)
    for unusual, usual in SPELLINGS.items():
        text = unusual.sub(usual, text)
    if tags := _last_joined(list(TAGGED.finditer(text)), text):
        return _listed(_boxed(tag[1]) or _in_marked(tag[1], gold) for tag in tags), True
    if boxed := _boxed(text):
        return boxed, True
    _, hashes, result = text.rstrip().rpartition("\n")[2].rpartition("####")
    if hashes or (gold is None and "\n" not in text):
        return _in_marked(result, gold), True
    return _in_prose(text, gold), False


def parts_of(answer: str, letters_are_units: bool = False) -> Answer:
    """With `letters_are_units`, 5m is five metres. Otherwise it is a product, and only 5 m has a unit."""
    if len(answer) > LONGEST_FORMULA:
        return Answer("", "", "")
    choice = CHOICE.fullmatch(answer)
    if choice and not ANOTHER_CHOICE.search(choice["rest"] or ""):
        return parts_of(choice["rest"] or "", letters_are_units)._replace(choice=choice["letter"])
    if in_base := IN_BASE.fullmatch(answer):
        return Answer("", in_base[1], f"base {in_base[2]}")
    unit, value = LAST_UNIT.search(answer), LAST_UNIT.sub("", answer)
    if not unit:
        return Answer("", _as_latex(answer), "")
    if len(unit["name"]) == 1 and (VARIABLE.search(value) or not (unit["space"] or letters_are_units)):
        return Answer("", _as_latex(answer), "")
    return Answer("", _as_latex(value), next((names for names in UNITS if regex.fullmatch(names, unit["name"])), ""))


def _as_latex(formula: str) -> str:
    """Rewrites what math-verify misreads: it takes 1e-05 for e - 5, 1 1/2 for 1, and both 3 4 and 3(4) for 7."""
    if ", " in formula or not regex.search(r"[(\[]|\\\{", formula):  # In brackets, [1,100] is two numbers.
        formula = regex.sub(rf"(?<![\d_^]){DIGITS}", lambda number: regex.sub("[, ]", "", number[0]), formula)
    formula = regex.sub(r"(?<=\d)[eE]\+?(-?)0*(\d+)\b", r"\\cdot 10^{\1\2}", formula)
    formula = regex.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", formula)
    formula = regex.sub(r"(?<=(?<![\w^]|frac )\d+) (?=\d)", ", ", formula)
    formula = regex.sub(r"(?<=(?<![\w^])\d+|\)) ?(?=\([-\d]|\(\\frac)", r"\\cdot ", formula)
    formula = formula.replace(r"\sqrt(", "sqrt(")
    return regex.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating_decimal, formula)


def _repeating_decimal(number: Any) -> str:
    whole, once, repeated = number.groups()
    top = int(whole + once + repeated) - int(whole + once or 0)
    return rf"\frac{{{top}}}{{{'9' * len(repeated)}{'0' * len(once)}}}"


def _boxed(text: str) -> str:
    boxes: list[Any] = []
    starts = []
    for brace in regex.finditer(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", text):
        if brace[0] == "{" or len(brace[0]) > 2:
            starts.append(brace)
        elif brace[0] == "}" and starts:
            start = starts.pop()
            if start[0] != "{" and (not boxes or boxes[-1].end() <= start.start()):  # Of nested boxes, the inner one.
                boxes.append(BOX.match(text, start.start(), brace.end()))
    return _listed(_in_box(box[1]) for box in _last_joined(boxes, text))


def _in_box(text: str) -> str:
    """Every formula in a box is offered as the answer, whichever words stand between them."""
    if _has_words(text) and not regex.match(r" ?\(?[A-E]\)", text) and (formulas := _formulas(text)):
        return _listed(_trimmed(formula[0]) for formula in formulas)
    return _bare(text)


def _in_marked(text: str, gold: str | None) -> str:
    return _in_prose(text, gold) if _has_words(text) else _bare(text)


def _in_prose(text: str, gold: str | None) -> str:
    text = regex.sub(r"</?[a-z]{1,9}>|<\|\w{1,20}\|>", "\n", text)
    if (gold is not None and not HAS_VALUE.search(gold)) or not (formulas := _formulas(text)):
        text = text.rstrip()
        lead_in = next(filter(None, (pattern.search(text) for pattern in LEAD_INS)), None)
        words = text[lead_in.end() if lead_in else 0 :].strip("*:\n ")
        return _bare(regex.split(r"\n|,? (?:because|since) ", words, maxsplit=1)[0].rstrip("!"))
    formulas = _last_joined(formulas, text)
    if len(formulas) > 1 and not (", " in gold if gold else " and " in text[formulas[0].start() :]):
        formulas = _guesses(formulas, text)
    return _listed(_trimmed(formula[0]) for formula in formulas)


def _guesses(formulas: list[Any], text: str) -> list[Any]:
    """All of them, or only the last: prose also has "1 hour or 60 minutes", "in 2020, 18 came" and "$5 and $6"."""
    before, last = formulas[-2:]
    gap = text[before.end() : last.start()]
    if regex.match(r"[^=a-z]*\d ?=", last[0]):
        are_guesses = False  # It is the next step of a calculation.
    elif regex.search(rf"\b{OR}\b", gap):
        are_guesses = len({parts_of(_trimmed(formula[0])).unit for formula in (before, last)} - {""}) < 2
    elif regex.search(r"[.\n]", gap) or regex.search(r"\d ?=", before[0]) or "=" in last[0]:
        are_guesses = False
    else:
        is_pair = len(formulas) == 2 and ("and" in gap or NOUN.match(text, last.end())[0])
        are_guesses = not is_pair or text.endswith("between ", 0, before.start())
    return formulas if are_guesses else [last]


def _last_joined(found: list[Any], text: str) -> list[Any]:
    """The last match, with those before it that only punctuation, an "and" or an "or" keeps apart from it."""
    joined = found[-1:]
    for before in reversed(found[-LONGEST_FORMULA:-1]):
        noun = NOUN.match(text, found[-1].end())[0]  # As in "3 eggs or 4 eggs".
        if not JOINER.fullmatch(text[before.end() : joined[0].start()].removeprefix(noun)):
            break
        joined.insert(0, before)
    return joined


def _formulas(text: str) -> list[Any]:
    return [formula for formula in FORMULA.finditer(text) if HAS_VALUE.search(formula[0])]


def _has_words(text: str) -> bool:
    return bool(regex.search(r"\p{L}{2}", FORMULA.sub(" ", text)))


def _listed(answers: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(answers))


def _bare(text: str) -> str:
    return " ".join(text.split()).strip("*").removesuffix(".").strip()


def _trimmed(formula: str) -> str:
    """Without the dashes and brackets that belong to the sentence around it."""
    formula = regex.sub(r"^(?:[ *_=>)\]/,&]|- |\\\\)+", "", formula).rstrip(" -+*/_=<>([,&\\")
    extra = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    return (formula.lstrip("([") if extra > 0 else formula.rstrip(")]") if extra else formula).strip()
