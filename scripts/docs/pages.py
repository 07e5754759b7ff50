"""MkDocs hooks. The README becomes the first page, and each file outside docs/ that a page links to gets a page."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
_OUTSIDE = re.compile(r"\]\(\.\./([\w./-]+)\)")


def on_files(files: Files, config: Any) -> Files:
    readme = re.sub(r"\]\((?!http|#)", "](../", (ROOT / "README.md").read_text()).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name in {
        name for page in files.documentation_pages() for name in _OUTSIDE.findall(page.content_string)
    }:
        if (path := ROOT / name).is_file():  # or else MkDocs reports the link as broken
            content = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
            files.append(
                File.generated(config, f"{name}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _OUTSIDE.sub(r"](\1.md)", markdown)
