"""Parses the tests in a cell of the data, and compares a program's results with the expected values."""

import ast
import builtins
import json
import math
import operator
import sys
import textwrap
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grpo_lightning.rewards.text import is_blank

INPUT_KEYS = ("input", "inputs", "stdin", "args")
OUTPUT_KEYS = ("output", "outputs", "stdout", "expected", "expected_output")
FUNCTION_KEYS = ("fn_name", "function")
CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}
CONSTRUCTORS: dict[str, Any] = CONTAINERS | {"float": float, "sorted": sorted}
ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
FORMS = (
    'Write each test as `assert f(1) == 2`, as {"input": "1", "output": "2"} for stdin and stdout, or as'
    ' {"function": "f", "args": [1], "expected": 2}.'
)


class Case(NamedTuple):
    """One test. `accepts` checks the call's value or the stdout. It runs outside the sandbox, to hide the answer."""

    accepts: Callable[[Any], object]
    stdin: str = ""
    call: str = ""
    imports: str = ""


def cases_in(cell: Any, packages: Collection[str] = ()) -> list[Case]:
    """The tests in a cell. A blank cell gives no tests, and an unusable cell raises a ValueError."""
    cell = _from_text(cell) if isinstance(cell, str) else cell
    if isinstance(cell, Mapping) and "test_cases" in cell:
        return cases_in(cell["test_cases"], packages)
    if isinstance(cell, Mapping):
        inputs, outputs = _field(cell, INPUT_KEYS), _field(cell, OUTPUT_KEYS)
        cell = _side_by_side(cell, inputs, outputs) if _are_columns(cell, inputs, outputs) else [cell]
    if not _is_list(cell):
        cell = [] if is_blank(cell) else [cell]
    cases = [_from_pair(item) for item in cell if not isinstance(item, str)]
    if lines := [textwrap.dedent(item) for item in cell if isinstance(item, str)]:
        cases += _from_asserts("\n".join(lines), packages)
    if cases and all(not case.call and case.accepts("") for case in cases):
        raise ValueError("Every test expects no output, so an empty program would pass. Add a test with output.")
    return cases


def value_in(text: str) -> Any:
    """Decode the return value that the runner wrote as JSON. The text is untrusted: the program can write there."""

    def decoded(item: Any) -> Any:
        match item:
            case None | int() | float() | str():
                return item
            case [str(kind), list(items)] if kind in CONTAINERS:
                return CONTAINERS[kind](map(decoded, items))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["complex", str(number)]:
                return complex(number)
        raise ValueError("It is not plain data.")

    return decoded(json.loads(text))


def _from_text(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{", '"')):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            return ast.literal_eval(text.strip())  # pandas writes a list into a CSV as Python.
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"The cell is not valid JSON: {error}. Write it with `json.dumps`.") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _field(test: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of `keys` that has a value. Tables give all tests the same keys, and fill the gaps with None."""
    return next((test[key] for key in keys if test.get(key) is not None), None)


def _are_columns(cell: Mapping[str, Any], inputs: Any, outputs: Any) -> bool:
    return _is_list(inputs) and _is_list(outputs) and ("inputs" in cell or not _field(cell, FUNCTION_KEYS))


def _side_by_side(cell: Mapping[str, Any], inputs: Any, outputs: Any) -> list[dict[str, Any]]:
    if len(inputs) != len(outputs):
        raise ValueError(f"The cell has {len(inputs)} inputs and {len(outputs)} outputs. Give one output per input.")
    # APPS and TACO wrap each expected value in a list in some rows, and not in others.
    may_be_wrapped = all(_is_list(output) and len(output) == 1 for output in outputs)
    shared = {"function": _field(cell, FUNCTION_KEYS), "may_be_wrapped": may_be_wrapped}
    return [{"input": given, "output": output} | shared for given, output in zip(inputs, outputs, strict=True)]


def _from_pair(test: Any) -> Case:
    if not isinstance(test, Mapping) or not all(test.keys() & keys for keys in (INPUT_KEYS, OUTPUT_KEYS)):
        raise ValueError(f"The test {test!r:.80} does not name its input and its output. {FORMS}")
    given, expected, name = (_field(test, keys) for keys in (INPUT_KEYS, OUTPUT_KEYS, FUNCTION_KEYS))
    if not name:
        if test.get("testtype") == "functional":
            raise ValueError(f"The test {test!r:.80} is a call, and does not name its function. {FORMS}")
        return Case(partial(_is_printed, _lines(_stream(expected))), stdin=_stream(given))
    if not (isinstance(name, str) and name.isidentifier() and _is_list(given)):
        raise ValueError(f"The test {test!r:.80} needs a function's name and a list of arguments. {FORMS}")
    expected = _as_json(expected)
    accepted = [expected, expected[0]] if test.get("may_be_wrapped") else [expected]
    function = f"(Solution().{name} if hasattr(globals().get('Solution'), {name!r}) else {name})"
    arguments = f"(lambda inf=1e999, nan=1e999 * 0: {_plain(given)!r})()"  # `repr` writes inf and nan as names.
    return Case(lambda value: _as_json(value) in accepted, call=f"{function}(*{arguments})")


def _stream(text: Any) -> str:
    lines = text if _is_list(text) else [text]
    if not all(isinstance(line, str | int | np.integer) for line in lines):
        raise ValueError(f"With no function named, an input or output must be text, not {text!r:.60}. {FORMS}")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _is_printed(expected: list[str], stdout: str) -> bool:
    return _lines(stdout) == expected


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in CONTAINERS.values():
        return type(value)(map(_plain, value))
    if value is None or isinstance(value, int | float | str | bytes | complex):
        return value
    raise ValueError(f"A test holds a {type(value).__name__}. Use only numbers, text, lists and dicts.")


def _as_json(value: Any) -> Any:
    """Turn tuples into lists and keys into strings, because a test that was stored as JSON cannot tell them apart."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if _is_list(value) else _plain(value)


def _from_asserts(source: str, packages: Collection[str]) -> list[Case]:
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise ValueError(f"The cell is neither JSON nor Python: {error.msg}. {FORMS}") from None
    imports = [line for line in statements if isinstance(line, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).partition(".")[0] for line in imports for alias in line.names}
    for node in imports:
        for module in [node.module or ""] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]:
            if module.partition(".")[0] not in {*sys.stdlib_module_names, *packages, "solution"}:
                raise ValueError(f"A test imports `{module}`, which the sandbox lacks. Add it to `packages`.")
    cases = []
    for line in statements:
        if line in imports:
            continue
        try:
            if not isinstance(line, ast.Assert):
                raise ValueError("only imports and `assert` lines are supported")
            call, accepts = _split(line.test)
            _check_call(call, imported, is_yes_or_no=accepts in (bool, operator.not_) or _expects_bool(line.test))
        except (ValueError, TypeError, ArithmeticError) as error:
            shown = ast.unparse(line).partition("\n")[0]
            raise ValueError(f"`{shown:.80}` cannot be checked outside the sandbox: {error}. {FORMS}") from None
        cases.append(Case(accepts, call=ast.unparse(call), imports="\n".join(map(ast.unparse, imports))))
    if not cases:
        raise ValueError(f"The cell has no `assert` line. {FORMS}")
    return cases


def _split(test: ast.expr) -> tuple[ast.expr, Callable[[Any], object]]:
    """Split an assertion into the call, which runs in the sandbox, and a function that checks the call's value."""
    match test:
        case ast.Compare(left, [ast.Eq() | ast.Is() as sign], [right]):
            try:
                call, expected = left, _constant(right)
            except ValueError:
                call, expected = right, _constant(left)
            is_identity = isinstance(sign, ast.Is) and (expected is None or isinstance(expected, bool))
            return call, partial(operator.is_ if is_identity else operator.eq, expected)
        case ast.Compare(ast.Call(ast.Name("abs"), [ast.BinOp(call, ast.Sub(), right)]), [ast.Lt() | ast.LtE()], [gap]):
            return call, partial(math.isclose, float(_constant(right)), rel_tol=0, abs_tol=float(_constant(gap)))
        case ast.Call(ast.Attribute(ast.Name("math"), "isclose") | ast.Name("isclose"), [call, right], keywords):
            tolerances = {str(keyword.arg): _constant(keyword.value) for keyword in keywords}
            math.isclose(_constant(right), 0, **tolerances)  # Raises early for a wrong number or tolerance.
            return call, partial(math.isclose, _constant(right), **tolerances)
        case ast.UnaryOp(ast.Not(), ast.Call() as call):
            return call, operator.not_
        case ast.Call():
            return test, bool
    raise ValueError("it does not compare a call with a literal value")


def _expects_bool(test: ast.expr) -> bool:
    sides = [test.left, *test.comparators] if isinstance(test, ast.Compare) else []
    return any(isinstance(side, ast.Constant) and isinstance(side.value, bool) for side in sides)


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), [argument], []) if name in CONSTRUCTORS:
            return CONSTRUCTORS[name](_constant(argument))
        case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
            return ARITHMETIC[type(sign)](_constant(left), _constant(right))
        case ast.List(items) | ast.Tuple(items):
            return (list if isinstance(node, ast.List) else tuple)(map(_constant, items))
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError("the expected value is not written out as a literal") from None


def _check_call(call: ast.expr, imported: set[str], is_yes_or_no: bool) -> None:
    """Refuse an expression that would take the comparison into the sandbox, or that no program could pass."""
    nodes = list(ast.walk(call))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    known = {*imported, *vars(builtins), *(node.arg for node in nodes if isinstance(node, ast.arg))}
    known |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    if not functions:
        raise ValueError("it calls no function")
    if unknown := [name.id for name in names if name.id not in known and name not in functions]:
        raise ValueError(f"it uses `{unknown[0]}`, which is neither imported nor a literal")
    in_lambdas = {inner for node in nodes if isinstance(node, ast.Lambda) for inner in ast.walk(node)}
    inner = {name.id for name in functions[1:] if isinstance(name, ast.Name)} - {*vars(builtins), "Solution"}
    # As in `is_same(f(1), 2)`, where the 2 is the expected value.
    judges_a_result = is_yes_or_no and inner
    if judges_a_result or any(isinstance(node, ast.Compare) and node not in in_lambdas for node in nodes):
        raise ValueError("the comparison is part of the call")
