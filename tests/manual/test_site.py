"""The parts of the site that can be checked without its generator. `make docs` checks links and docstrings."""

import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

from docs.site import build_site
from tests.manual.pages import ROOT


def public_objects():
    for file in [*(ROOT / "grpo_lightning").rglob("*.py"), *(ROOT / "grpo_lightning/callbacks").glob("*.py")]:
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name and "\n__all__ = " in file.read_text(encoding="utf-8"):
            module = import_module(name)
            yield from (getattr(module, public) for public in module.__all__)


def test_the_api_reference_has_every_public_name_once():
    overview, listed = (ROOT / "docs/api.md").read_text(encoding="utf-8"), []
    for page in (ROOT / "docs/api").glob("*.md"):
        paths = re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)
        [row] = [line for line in overview.splitlines() if f"(api/{page.name})" in line]
        assert re.findall(r"`(\w+)`", row) == [path.rpartition(".")[2] for path in paths], "Update docs/api.md."
        listed += map(pkgutil.resolve_name, paths)
    assert set(listed) == set(public_objects()), "List each public name on a page in docs/api."
    assert len(listed) == len(set(listed))


@pytest.fixture
def repository(tmp_path):
    files = {
        "README.md": "[Guide](docs/guide.md#top)",
        "CONTRIBUTING.md": "",
        "docs/guide.md": "",
        "docs/curve.png": "pixels",
        build_site.CONFIG: "site_name: x\nnav:\n  - README.md\n  - Guide: docs/guide.md\n  - CONTRIBUTING.md\n",
        "configs/run.yaml": "model: {}\n",
        "fences.py": '"""\n```\n[no link](missing.py) <b>\n```\n"""\n',
        "start.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": ["import ", "os"]}]}),
    }
    for name, text in files.items():
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return (tmp_path / "repository").resolve()


def copied(repository, guide):
    """Returns the errors, and the text of each copied file."""
    (repository / "docs/guide.md").write_text(guide)
    errors = build_site.copy_pages(repository, pages := Path("pages"))
    return errors, {path.relative_to(pages).as_posix(): path.read_text() for path in pages.rglob("*.*")}


def test_a_linked_file_or_folder_becomes_a_page(repository):
    errors, files = copied(repository, "[a](../configs/) [`b`](../fences.py#L2) [c](../start.ipynb) ![d](curve.png)")
    assert errors == []
    assert files["docs/guide.md"] == "[a](../configs.md) [`b`](../fences.py.md) [c](../start.ipynb.md) ![d](curve.png)"
    assert files["README.md"] == "[Guide](docs/guide.md#top)"
    assert files["docs/curve.png"] == "pixels"
    assert files["configs.md"].endswith("- [`run.yaml`](configs/run.yaml.md)\n")
    assert files["configs/run.yaml.md"].endswith("```yaml\nmodel: {}\n```\n")
    assert files["fences.py.md"].endswith(f"``````python\n{(repository / 'fences.py').read_text()}``````\n")
    assert files["start.ipynb.md"].endswith("```python\nimport os\n```\n")


def test_code_and_web_links_are_left_alone(repository):
    guide = "`tools[0](city)` [a](https://example.com/a.py) [b](#top)\n\n```python\ntools[0](city)\n```\n"
    errors, files = copied(repository, guide)
    assert (errors, files["docs/guide.md"]) == ([], guide)


@pytest.mark.parametrize("target", ["../configs/missing.yaml", "missing.png", "../.."])
def test_a_link_to_a_file_that_is_not_in_the_repository_is_an_error(repository, target):
    errors, _ = copied(repository, f"[a]({target})")
    assert errors == [f"docs/guide.md links to {target}, which is not in the repository."]


def test_the_navigation_must_list_exactly_the_pages_that_exist(repository):
    assert list(build_site.navigation_errors(repository)) == []
    (repository / "docs/guide.md").rename(repository / "docs/moved.md")
    unlisted, missing = build_site.navigation_errors(repository)
    assert "docs/moved.md is not in the navigation" in unlisted
    assert "lists docs/guide.md, which does not exist" in missing
