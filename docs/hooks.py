"""MkDocs hooks: equations become MathML, and linked source files are served as text."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SOURCE_LINK = re.compile(r"\]\(\.\./(\S+\.py)\)")
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files, config):
    pages = (page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    for path in {path for page in pages for path in SOURCE_LINK.findall(page)}:
        content = "\ufeff" + (ROOT / path).read_text(encoding="utf-8")
        files.append(File.generated(config, f"{path}.txt", content=content))
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    return files


def on_page_markdown(markdown, **_):
    return SOURCE_LINK.sub(r"](\1.txt)", markdown)


def on_page_content(page_html, **_):
    def mathml(found):
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return EQUATION.sub(mathml, page_html)
