"""The manual says only what is so. `make docs` checks its anchors, and builds its references."""

import ast
import re
import sys

import pytest
from manual_support import PAGES, ROOT, blocks, faults, run, shell_faults

import kbit

TEXTS = {str(page.relative_to(ROOT)): page.read_text("utf-8") for page in PAGES}
DOCSTRINGS = ["save", "optimize", "merge_lora", "KbitConfig"]  # doctest runs the other examples


def _pages_with(wanted):
    return [name for name, text in TEXTS.items() if any(map(wanted, blocks(text)))]


@pytest.fixture
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.mark.usefixtures("_empty_folder")
@pytest.mark.parametrize("page", _pages_with(lambda block: block.is_quick))
def test_quick_examples_run(page):
    run(block for block in blocks(TEXTS[page]) if block.is_quick)


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.usefixtures("_empty_folder")
@pytest.mark.parametrize("page", _pages_with(lambda block: block.can_run and not block.is_quick))
def test_whole_pages_run(page):
    run(block for block in blocks(TEXTS[page]) if block.can_run)


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.usefixtures("_empty_folder")
@pytest.mark.parametrize("name", DOCSTRINGS)
def test_fenced_docstring_examples_run(name):
    (example,) = blocks(getattr(kbit, name).__doc__)
    run([example])


def test_no_fenced_docstring_example_is_left_out():
    sources = (file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))
    assert sum(source.count("```python") for source in sources) == len(DOCSTRINGS)


@pytest.mark.parametrize("page", TEXTS)
def test_names_flags_and_links_exist(page):
    assert not [*faults(TEXTS[page])]
    links = re.findall(r"\]\((?!http)([^)#]+)", TEXTS[page])
    assert not [link for link in links if not ((ROOT / page).parent / link).exists()]


def test_wrong_names_and_flags_are_found():
    text = (
        "<!-- not run: why -->\n```python\nkbit.lod('a')\nkbit.load('a', devise=0)\n```\n"
        "```sh\nkbit chat a --sistem b  # --fine\nmake tset\n```\n"
        "```py\n```\nUse `kbit.nn.Nothing` or `kbit speak`.\n"
    )
    wrong = {"kbit.lod('a')", "kbit.lod", "kbit.load('a', devise=0)", "--sistem", "tset"}
    assert {*faults(text)} == wrong | {"a block in 'py'", "kbit.nn.Nothing", "speak"}
    assert [block.can_run for block in blocks(text)] == [False, True, True]


def test_the_recommended_options_exist():
    options = re.findall(r"`(--[^`]+)`", TEXTS["docs/choosing.md"])
    assert options
    assert not [*shell_faults(f"kbit quantize {' '.join(options)}")]


def test_troubleshooting_quotes_real_messages():
    """Parsing joins the pieces of a message that spans lines."""
    trees = (ast.parse(file.read_text("utf-8")) for file in (ROOT / "src").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    quoted = re.findall(r"^\| `([^`]+)` \|", TEXTS["docs/troubleshooting.md"], re.MULTILINE)
    assert quoted
    assert not [part for each in quoted for part in each.split("…") if part.strip() not in strings]
