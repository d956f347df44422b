def outline(book):
    """The paragraphs, with "# title" before a chapter and "---" before any other scene."""
    lines = []
    for paragraph in book.paragraphs:
        lines += [f"# {paragraph.chapter}"] if paragraph.chapter else ["---"] * paragraph.new_scene
        lines.append(paragraph.text)
    return lines
