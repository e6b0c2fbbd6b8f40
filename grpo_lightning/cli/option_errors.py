"""Turns the parser's error message into a few lines that name the mistake and its fix."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import yaml
from torch.optim import Optimizer

from grpo_lightning._common.arguments import did_you_mean, nearest
from grpo_lightning._common.unknown_options import SECTIONS, advice
from grpo_lightning.cli.config_files import SUBCOMMANDS, composed, config_files, entries, words_of
from grpo_lightning.cli.import_errors import why_not_importable
from grpo_lightning.cli.shipped_configs import shipped_configs

MOST_LINES = 8
COMMANDS = ("fit", "check", "validate", "test", "predict", "report", "export", "serve")
OTHER_WORDS = {"train": "fit", "grpo": "fit", "eval": "validate", "evaluate": "validate", "generate": "predict"}
KINDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list, such as [first, second]",
    "tuple": "a list, such as [first, second]",
    "dict": "a mapping, such as {name: value}",
    "NoneType": "null",
}
VALUE = r"(?m)(?:Got|Given) value: (.*?)(?:\. Got value: .*)?$"
# How the parser refuses a class's argument: in a config, in a flag, and for a class that stands for a function.
UNKNOWN_ARGUMENTS = (
    r"class_path '(?P<kind>[\w.]+)':\s+(?:Option|Group '(?P<group>[^']+)' does not accept option) '(?P<name>[^'.]+)",
    r"class_path '(?P<kind>[\w.]+)':\s+unrecognized arguments: --(?:(?P<group>\w+)\.)?(?P<name>\w+)",
    r"callable class: Option '(?P<name>[^'.]+).*?class_path='(?P<kind>[\w.]+)'",
)


def explain(complaint: str, options: Collection[str], arguments: list[str]) -> str:
    """The lines to print. A message that is not recognized is returned without an explanation.

    Args:
        complaint: The parser's message.
        options: The dotted names of the options that the command takes.
        arguments: The command line.
    """
    mistake = _Mistake(complaint, options, arguments)
    explainers: list[Callable[[], Iterable[str]]] = [
        mistake.wrong_command,
        mistake.missing_config,
        mistake.broken_yaml,
        mistake.misplaced_value,
        mistake.unknown_options,
        mistake.missing_options,
        mistake.wrong_import_path,
        mistake.unknown_argument_of_a_class,
        mistake.wrong_type,
        mistake.refused_value,
    ]
    lines = next(filter(None, (list(explainer()) for explainer in explainers)), complaint.splitlines())
    if len(lines) > MOST_LINES + 1:
        lines[MOST_LINES:] = [f"... and {len(lines) - MOST_LINES} more lines."]
    return "\n".join(lines)


class _Mistake:
    """Each public method explains one kind of complaint, and yields nothing for the other kinds."""

    def __init__(self, complaint: str, options: Collection[str], arguments: list[str]) -> None:
        self._complaint, self._options, self._words = complaint, options, words_of(arguments)
        self._files = config_files(arguments)
        self._entries = [entry for file in self._files for entry in entries(file)]
        # The option, followed by the argument of its class if the complaint is about one.
        self._keys = re.findall(r'Parser key "([^"]+)"', complaint)
        self._key = "".join(re.findall(r'^Parser key "([^"]+)"', complaint))

    def wrong_command(self) -> Iterable[str]:
        listed = f"The commands are {', '.join(COMMANDS)}."
        if found := re.match(r"argument subcommand: invalid choice: '?([^' ]*)", self._complaint):
            meant = OTHER_WORDS.get(found[1]) or nearest(found[1], COMMANDS)
            yield f"There is no command `{found[1]}`.{f' Did you mean `{meant}`?' if meant else ''} {listed}"
        elif self._complaint.startswith('expected "subcommand"'):
            yield f"Give a command, as in `grpo-lightning fit --config quickstart`. {listed}"

    def missing_config(self) -> Iterable[str]:
        if self._key == "config" and (found := re.search("File does not exist: '(.*)'", self._complaint)):
            typed = next((Path(word) for word in self._words if found[1].endswith(f"/{Path(word).name}")), None)
            path = typed or Path(found[1])
            files = [str(file) for pattern in ("*.yaml", "*.yml") for file in path.parent.glob(pattern)]
            meant = did_you_mean(path, [*files, *shipped_configs()])
            yield f"There is no config at {path}.{meant} Give --config a YAML file, or the name of a shipped config."

    def broken_yaml(self) -> Iterable[str]:
        for file in self._files if re.search("Problems parsing config|Unexpected config", self._complaint) else ():
            try:
                if not isinstance(composed(file.path), yaml.MappingNode):
                    yield f"{file.path} has no keys. A config has the sections `model:`, `data:` and `trainer:`."
            except yaml.MarkedYAMLError as error:
                line = error.problem_mark.line + 1 if error.problem_mark else 1
                yield f"{file.path}, line {line}, is not valid YAML: {error.problem}."
                if "another document" in str(error.problem):
                    yield "Remove the `---`, or save each part as a file and give each to --config."
                else:
                    yield "Indent with spaces, line up the keys of one level, and quote any text that holds `: `."

    def misplaced_value(self) -> Iterable[str]:
        """Explain a value that is valid, but was written in the wrong place."""
        name = re.search(r"Given value: ([\w./~-]+)$", self._complaint)
        if self._key == "model" and name and "has no attribute" not in self._complaint:  # That is a misspelt subclass.
            yield f"`model` is a whole section. Give the model's name as `model.model`: `model: {{model: {name[1]}}}`."
        elif "Option 'class_path' is not accepted" in self._complaint:
            yield f"{self._place(self._key)}Beside `class_path`, put the class's options under `init_args: {{...}}`."
        elif self._words[:1] in (["--config"], ["-c"]) and re.match("Option '(model|data|trainer)", self._complaint):
            yield "Put the command first, as in `grpo-lightning fit --config my_run.yaml`."

    def unknown_options(self) -> Iterable[str]:
        """List all unknown options at once, because a config that was written for TRL has many of them."""
        if found := re.match("unrecognized arguments: (.*)", self._complaint):
            flags = [word[2:].partition("=")[0] for word in found[1].split() if word.startswith("--")]
            yield from (f"There is no option `--{flag}`.{self._advice(flag)}" for flag in flags)
            if not flags:
                is_config = found[1].endswith((".yaml", ".yml")) or found[1] in shipped_configs()
                fix = f"Write `--config {found[1]}`." if is_config else "Give each value after its option: see --help."
                yield f"`{found[1]}` does not belong to any option. {fix}"
        elif found := re.match("(?:Subcommand|Group) '[^']*' does not accept option '([^']*)'", self._complaint):
            unknown = dict.fromkeys(entry.key for entry in self._entries if self._is_unknown(entry.key))
            for key in unknown or [found[1]]:
                yield f"{self._place(key)}There is no option `{key}`.{self._advice(key)}"

    def missing_options(self) -> Iterable[str]:
        if found := re.match("the following arguments are required: (.*)", self._complaint):
            keys = [re.sub(rf"^({'|'.join(SUBCOMMANDS)})\.", "", key) for key in found[1].split(", ")]
            names, flags = " and ".join(f"`{key}`" for key in keys), " ".join(f"--{key} ..." for key in keys)
            if all("." in key for key in keys):
                yield f"A value is missing for {names}. Set it in a file that you give to --config, or add `{flags}`."
        elif found := re.search(
            r"(?:':|callable class:)\s+the following arguments are required: (\w+)", self._complaint
        ):
            yield f"{self._place(self._key)}`{self._key}` needs a value for `{found[1]}`."

    def wrong_import_path(self) -> Iterable[str]:
        argument = self._complaint.partition(" Parser key ")[2].partition("Given value")[0]
        if re.search("<class '(float|dict)'>", argument) and not re.search("Callable|class_path", argument):
            return  # The mistake is in a class's argument that takes a number or a mapping.
        before = ["given class_path '", "import path (?:string|format): ", "callable class: .*Got value: "]
        before += ["Given value: "] if re.search("Subtypes: .*Callable", self._complaint) else []
        named = rf"(?:{'|'.join(before)})([\w./~][\w./:~-]*)(?:'|$)"
        for path in dict.fromkeys(re.findall(named, self._complaint, re.MULTILINE)):
            if self._key and (reason := why_not_importable(path, self._key)):
                yield from f"{self._place(self._key, path)}`{self._key}` names `{path}`. {reason}".splitlines()
                return

    def unknown_argument_of_a_class(self) -> Iterable[str]:
        """If several classes are allowed, the parser reports an error for each. Only the first is explained."""
        for pattern in UNKNOWN_ARGUMENTS:
            if not (found := re.search(pattern, self._complaint.partition("Given value type")[0])):
                continue
            kind, name = pkgutil.resolve_name(found["kind"]), found["name"]
            if not inspect.isclass(kind):
                is_reward = self._key.endswith("rewards")
                fix = (
                    f"Give it arguments as {{fn: {found['kind']}, kwargs: {{...}}}}." if is_reward else "Name a class."
                )
                yield f"{self._place(self._key)}`{found['kind']}` is a function, but `class_path` takes a class. {fix}"
                return
            if group := found.groupdict().get("group"):  # An argument of the class that is itself a dataclass.
                kind = pkgutil.resolve_name(SECTIONS.get(f"model.{group}", found["kind"]))
            signatures = [inspect.signature(base).parameters.values() for base in kind.__mro__[:-1]]
            known = [one.name for parameters in signatures for one in parameters if one.kind < one.VAR_KEYWORD]
            if not known or kind is Optimizer:  # No class was named, so the parser has assumed the base class.
                example = f"{{class_path: {name if name[0].isupper() else 'MyClass'}, init_args: {{...}}}}"
                yield f"{self._place(self._key, name)}Name a class in `{self._key}`, as in `{example}`."
                return
            hint = advice(name, known, in_python=False) or f" Its options include {', '.join(known[:12])}."
            yield f"{self._place(self._key, name)}{kind.__name__} in `{self._key}` has no option `{name}`.{hint}"
            return

    def wrong_type(self) -> Iterable[str]:
        keys, value = self._keys, re.search(VALUE, self._complaint)
        if not keys or not value or ("class_path '" in self._complaint and len(keys) == 1):
            return
        innermost = self._complaint.partition(f'Parser key "{keys[1]}"')[2] if len(keys) > 1 else self._complaint
        innermost = re.split("Given value type|Problem with given class_path|Got value: Namespace", innermost)[0]
        choices = re.findall("'([^']*)'", "".join(re.findall(r"Expected a typing.Literal\[(.*?)\]", innermost)))
        kinds = [KINDS[kind] for kind in re.findall(r"Expected (?:a )?<class '(\w+)'>", innermost) if kind in KINDS]
        if (wanted := list(dict.fromkeys([*choices, *kinds]))) not in ([], ["null"]):
            value = re.search(VALUE, self._complaint.partition(f'key "{keys[-1]}"')[2]) or value
            listed = " or ".join(filter(None, [", ".join(wanted[:-1]), wanted[-1]]))
            key = ".".join(keys[:2])
            yield f"{self._place(key)}`{key}` must be {listed}, not {value[1]}.{did_you_mean(value[1], choices)}"

    def refused_value(self) -> Iterable[str]:
        """Of the types that an option may have, the parser's complaint about the first is usually the one to read."""
        keys = self._keys[:2]
        innermost = self._complaint.rpartition(f'Parser key "{keys[-1]}"')[2] if keys else ""
        if found := re.search(r"Errors:\n\s+- (.*?)\n\s*(?:- |Subclass types)", innermost, re.DOTALL):
            value = re.findall(r"Given value: (.*)", innermost)[0]
            if found[1].startswith("Not a valid subclass"):
                fix = "Give a mapping of its options, such as {name: value}, or of `class_path` and `init_args`."
            else:
                fix = re.sub(r".* a callable class: |\. Got value: .*", "", " ".join(found[1].split()))
            yield f"{self._place(self._key)}`{'.'.join(keys)}` cannot be {value:.100}. {fix:.300}"

    def _children(self, group: str) -> list[str]:
        """The names directly under a group of options, such as `model.sampling`. Other options have none."""
        prefix = f"{group}." if group else ""
        names = (option.removeprefix(prefix).partition(".")[0] for option in self._options if option.startswith(prefix))
        return [name for name in dict.fromkeys(names) if name != "help"]

    def _is_unknown(self, key: str) -> bool:
        group, _, name = key.rpartition(".")
        return bool(key and (children := self._children(group))) and name.removesuffix("+") not in children

    def _advice(self, key: str) -> str:
        group, _, name = key.rpartition(".")
        if group and not self._children(group):
            return did_you_mean(key, self._options)
        hint = advice(name, self._children(group), in_python=False)
        return hint or " Add --help to the command to list the options."

    def _place(self, key: str, text: str = "") -> str:
        """The file and line at which a config sets `key`, or `text` inside it. It is empty if a flag sets it."""
        if f"--{key}" in self._words:
            return ""
        inside = [entry for entry in self._entries if f"{entry.key}.".replace(".init_args", "").startswith(f"{key}.")]
        exact = [entry for entry in inside if text in (entry.node.value, entry.key.rpartition(".")[2])]
        for entry in exact[-1:] or [one for one in inside if one.file == inside[-1].file][:1]:
            return f"{entry.file}, line {entry.line}: "
        return ""
