"""Builds the manual into build/site. `make docs` runs this script.

The manual is written to be read in the repository, and links to files all over it. So this script first copies the
pages to build/pages, in the repository's layout, and adds a page for each source file that they link to.
"""

import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIG = "docs/site/mkdocs.yml"
# Code is matched too, so that text inside it is not mistaken for a link.
CODE_OR_LINK = re.compile(r"(?P<ticks>`+).*?(?P=ticks)|\]\((?P<target>[^\s():#]+)(?P<anchor>#[^\s()]*)?\)", re.DOTALL)
PICTURES = {".gif", ".jpg", ".png", ".svg"}
LANGUAGES = {".cfg": "ini", ".py": "python", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}


def manual_pages(root: Path) -> list[Path]:
    return [root / "README.md", root / "CONTRIBUTING.md", *sorted((root / "docs").rglob("*.md"))]


def navigation_errors(root: Path) -> Iterator[str]:
    """Compares the navigation with the pages that exist, which Zensical's strict mode does not do."""
    navigation = (root / CONFIG).read_text(encoding="utf-8").partition("\nnav:")[2]
    listed = set(re.findall(r"\S+\.md$", navigation, re.MULTILINE))
    existing = {page.relative_to(root).as_posix() for page in manual_pages(root)}
    yield from (f"{page} is not in the navigation. Add it to `nav` in {CONFIG}." for page in sorted(existing - listed))
    yield from (f"`nav` in {CONFIG} lists {page}, which does not exist." for page in sorted(listed - existing))


def copy_pages(root: Path, destination: Path) -> list[str]:
    """Copies the manual and all that it links to. Returns an error for each link to a missing file.

    Links to other pages are left for Zensical to check.
    """
    errors = []

    def write(path: Path, content: bytes) -> None:
        (copy := destination / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)

    def copy_page(page: Path, text: str) -> None:
        write(page, CODE_OR_LINK.sub(lambda found: follow(found, page), text).encode())

    def follow(found: re.Match[str], page: Path) -> str:
        if not found["target"] or found["target"].endswith(".md"):
            return found[0]
        target = (page.parent / found["target"]).resolve()
        if not target.exists() or root not in target.parents:
            errors.append(f"{page.relative_to(root)} links to {found['target']}, which is not in the repository.")
            return found[0]
        if target.suffix in PICTURES:
            write(target, target.read_bytes())
            return found[0]
        source_page = target.with_name(f"{target.name}.md")
        if not (destination / source_page.relative_to(root)).exists():
            # Source files stay out of the search, where they would crowd out the manual.
            header = f"---\nsearch: {{exclude: true}}\n---\n\n# `{target.relative_to(root).as_posix()}`\n\n"
            copy_page(source_page, header + as_markdown(target))
        return f"]({found['target'].rstrip('/')}.md)"

    for page in manual_pages(root):
        copy_page(page, page.read_text(encoding="utf-8"))
    for style in root.glob("docs/site/*.css"):
        write(style, style.read_bytes())
    return errors


def as_markdown(path: Path) -> str:
    """A folder becomes a list of its files, a notebook becomes its cells, and any other file becomes a code block."""
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in {*LANGUAGES, ".ipynb", ".md"})
        return "".join(f"- [`{file}`]({path.name}/{file})\n" for file in files if file != "__init__.py")
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return code_block(text, LANGUAGES.get(path.suffix, "text"))
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    return "\n\n".join(code_block(source, "python") if kind == "code" else source for kind, source in cells)


def code_block(code: str, language: str) -> str:
    fence = "```" + max(re.findall("`+", code), key=len, default="")  # Longer than any fence in the code.
    return f"{fence}{language}\n{code.rstrip()}\n{fence}\n"


def main() -> None:
    import zensical  # Imported here because the tests import this file without it.

    build = ROOT / "build"
    for folder in ("pages", "site"):
        shutil.rmtree(build / folder, ignore_errors=True)
    errors = [*navigation_errors(ROOT), *copy_pages(ROOT, build / "pages")]
    config = shutil.copy(ROOT / CONFIG, build)

    # mkdocstrings only logs a docstring that does not match its signature, and strict mode does not see the log.
    logged = BufferingHandler(sys.maxsize)
    logged.setLevel(logging.WARNING)
    logging.getLogger().addHandler(logged)
    try:
        zensical.build(str(config), {"clean": True, "strict": True})
    except RuntimeError as error:
        errors.append(f"Zensical: {error}")
    errors += dict.fromkeys(record.getMessage() for record in logged.buffer)
    if errors:
        sys.exit("\n".join(errors))
    print("The site is in build/site. Serve it with: python3 -m http.server --bind 127.0.0.1 --directory build/site")


if __name__ == "__main__":
    main()
