"""MkDocs hooks that bring results/ and examples/ into the site, which otherwise ends at docs/."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_SCRIPT_LINK = re.compile(r"^\[.*\]\(\.\./(examples/\w+\.py)\)$", re.MULTILINE)


def on_files(files: Files, config: Any) -> Files:
    """Add the figures and pages of results/."""
    for path in sorted([*ROOT.glob("results/*.png"), *ROOT.glob("results/*.md")]):
        files.append(File.generated(config, f"results/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Show a script in place of a line that links to it, and adapt links to the site's layout."""
    markdown = _SCRIPT_LINK.sub(lambda link: _code_block(ROOT / link[1]), markdown)
    return markdown.replace("](../results/", "](results/").replace("](../docs/", "](../")


def _code_block(script: Path) -> str:
    return f"```python\n{script.read_text()}```"
