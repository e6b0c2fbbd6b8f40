"""Reads the code blocks of the manual."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?P<not_run><!-- not run: \w[^\n]* -->\n+)?"
    r'^(?P<fence> *`{3,})(?P<language>\w*)(?: title="(?P<file>[^"]+)")?\n(?P<code>.*?)^(?P=fence)$',
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Block:
    language: str
    code: str
    file: str | None
    is_run: bool
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found["language"],
            textwrap.dedent(found["code"]),
            found["file"],
            not found["not_run"],
            text.count("\n", 0, found.start("code")) + 1,
        )
        for found in BLOCK.finditer(text)
    ]
