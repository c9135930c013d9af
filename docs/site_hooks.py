"""MkDocs hooks that bring the README and the examples into the site, so that links to them work there too."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    """Add the README as the home page, the changelog, and the examples as files."""
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "changelog.md")):
        text = (ROOT / source).read_text(encoding="utf-8").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    for pattern in ("examples/**/*.py", "examples/**/*.yaml"):
        for path in ROOT.glob(pattern):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, config, files):
    """Point the links that leave `docs/` at the copies."""
    up = "../" * page.file.src_uri.count("/")
    markdown = markdown.replace(f"]({up}../README.md", f"]({up}index.md")
    return markdown.replace(f"]({up}../examples/", f"]({up}examples/")
