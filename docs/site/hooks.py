"""What MkDocs needs beyond docs/: the pages in the repository's root, and the command reference."""

import re
import subprocess
import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
ROOT_FILES = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "LICENSE": "LICENSE",
}
COMMANDS = "<!-- commands -->"


def on_files(files, config):
    for name, source in ROOT_FILES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository, and the site has no level above docs/."""
    if page.file.src_uri in ROOT_FILES:
        return markdown.replace("](docs/", "](")
    if COMMANDS in markdown:
        return markdown.replace(COMMANDS, _commands())
    return re.sub(r"\]\(\.\./(?=[A-Z])", "](", markdown)


def _commands():
    typer = [sys.executable, "-m", "typer", "--app", "_app", "kbit.cli"]
    text = subprocess.check_output([*typer, "utils", "docs", "--name", "kbit"], text=True)
    return text.partition("\n")[2]  # the page has its own title
