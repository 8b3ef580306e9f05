"""A MkDocs hook that brings the files outside docs/ into the site, so that links work as in the repository.

A file that a page links to gets a page under ``repository/``. A page with a ``<!-- source: PATH -->`` line
shows that file in place of the line, and links to the file lead there instead.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
_FOLDER = "repository/"
# Code comes first, so that ``f[i](x)`` in it is not taken for a link.
_CODE_OR_LINK = re.compile(r"(?P<fence>`+).*?(?P=fence)|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)\s]*)?\)", re.S)
_SOURCE = re.compile(r"^<!-- source: (\S+) -->$", re.MULTILINE)
_LANGUAGES = {".py": "python", ".h": "cpp", ".cpp": "cpp", ".cu": "cuda", ".toml": "toml", ".yml": "yaml"}

# Where the site has each file that is outside docs/, by its path in the repository.
_places: dict[str, str] = {}


def _listing(path: str) -> str:
    language = _LANGUAGES.get(Path(path).suffix, "text")
    return f"``````{language}\n{(ROOT / path).read_text().rstrip()}\n``````"


def _origin(file: File) -> str:
    """The path in the repository from which the links of a page start."""
    return file.src_uri.removeprefix(_FOLDER) if file.generated_by else f"docs/{file.src_uri}"


def _target(file: File, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(_origin(file)), link))


def _stand_in(path: str, config: MkDocsConfig) -> File:
    """Markdown as a page, a notebook or a picture as it is, and a listing of anything else."""
    source = ROOT / path
    place = _FOLDER + path
    if source.suffix in (".md", ".ipynb", ".png"):
        return File.generated(config, place, abs_src_path=str(source))
    if source.is_dir():
        body = "\n".join(f"- `{entry.name}`" for entry in sorted(source.glob("[!_.]*")))
    else:
        body = _listing(path)
    return File.generated(config, f"{place}.md", content=f"# `{path}`\n\n{body}\n")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _places.clear()
    unread = list(files.documentation_pages())
    for file in unread:
        _places.update(dict.fromkeys(_SOURCE.findall(file.content_string), file.src_uri))
    if "tutorials/index.md" in files.src_uris:
        _places["tutorials"] = "tutorials/index.md"
    while unread:
        file = unread.pop()
        for match in _CODE_OR_LINK.finditer(file.content_string):
            path = match["path"] and _target(file, match["path"])
            if not path or path.startswith("docs/") or path in _places or not (ROOT / path).exists():
                continue
            added = _stand_in(path, config)
            files.append(added)
            _places[path] = added.src_uri
            if added.is_documentation_page():
                unread.append(added)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def relinked(match: re.Match) -> str:
        if not match["path"]:
            return match[0]
        path = _target(page.file, match["path"])
        place = _places.get(path, path.removeprefix("docs/"))
        return f"]({posixpath.relpath(place, posixpath.dirname(page.file.src_uri))}{match['anchor'] or ''})"

    if page.file.generated_by and not (ROOT / _origin(page.file)).exists():
        page.meta["search"] = {"exclude": True}  # A listing.
    return _SOURCE.sub(lambda match: _listing(match[1]), _CODE_OR_LINK.sub(relinked, markdown))
