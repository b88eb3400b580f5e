"""MkDocs hooks that bring the figures and tables in results/ into the site, which ends at docs/."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    for path in sorted([*ROOT.glob("results/*.png"), *ROOT.glob("results/*.md")]):
        files.append(File.generated(config, f"results/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../results/", "](results/").replace("](../docs/", "](../")
