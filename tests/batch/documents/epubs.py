"""Writes small EPUB files."""

import zipfile


def write_epub(path, pages, *, css="", metadata="", items="", guide="", files=None):
    """`pages` maps each file's name to its body, or to None for one that the zip lacks."""
    manifest = "".join(f'<item id="p{n}" href="{name}"/>' for n, name in enumerate(pages))
    spine = "".join(f'<itemref idref="p{n}"/>' for n in range(len(pages)))
    package = (
        f"<package><metadata><title>Salt</title>{metadata}</metadata>"
        f"<manifest>{manifest}{items}</manifest><spine>{spine}</spine><guide>{guide}</guide>"
        "</package>"
    )
    head = '<head><title>Salt</title><link rel="stylesheet" href="a.css"/></head>'
    with zipfile.ZipFile(path, "w") as archive:
        container = '<container><rootfile full-path="p.opf"/></container>'
        archive.writestr("META-INF/container.xml", container)
        archive.writestr("p.opf", package)
        archive.writestr("a.css", css)
        for name, body in pages.items():
            if body is not None:
                archive.writestr(name, f"<html>{head}<body>{body}</body></html>")
        for name, data in (files or {}).items():
            archive.writestr(name, data)
