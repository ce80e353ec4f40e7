"""MkDocs hooks that give the site a page for each file or folder outside docs/ that is linked to.

The manual links to the source by relative paths, which work in the repository but lead out of the
site. A link to a path that does not exist is left as it is, so that the strict build fails on it.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK_TO_SOURCE = re.compile(r"\]\(\.\./([^)#\s]+)\)")
LANGUAGES = {".py": "python", ".toml": "toml", ".txt": "text"}


def page_of(path):
    return f"source/{path.relative_to(ROOT).as_posix().replace('/', '-')}.md"


def source_pages(path):
    """The page of a file, or those of a folder and the source files in it, by their addresses."""
    pages = {}
    if path.is_dir():
        members = sorted(file for file in path.iterdir() if file.suffix in LANGUAGES)
        body = "\n".join(f"- [{file.name}](../{page_of(file)})" for file in members)
        for file in members:
            pages |= source_pages(file)
    else:
        body = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}````"
    title = path.relative_to(ROOT).as_posix()
    settings = f"---\ntitle: {title}\nhide: [toc]\nsearch:\n  exclude: true\n---"
    return pages | {page_of(path): f"{settings}\n\n# `{title}`\n\n{body}\n"}


def on_files(files, config):
    pages = {}
    for file in files.documentation_pages():
        for target in LINK_TO_SOURCE.findall(file.content_string):
            if (ROOT / target).exists():
                pages |= source_pages(ROOT / target)
    for address, text in pages.items():
        files.append(
            File.generated(config, address, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown, page, **_):
    def into_site(link):
        path = ROOT / link[1]
        return f"]({page_of(path)})" if path.exists() else link[0]

    return markdown if page.file.generated_by else LINK_TO_SOURCE.sub(into_site, markdown)
