from omni_serve.text.frontend import TaggedVoice, TextFrontend


def outline(book):
    """The paragraphs, with "# title" before a chapter and "---" before any other scene."""
    lines = []
    for paragraph in book.paragraphs:
        lines += [f"# {paragraph.chapter}"] if paragraph.chapter else ["---"] * paragraph.new_scene
        lines.append(paragraph.text)
    return lines


def pieces(paragraph):
    reader = TextFrontend(find_voice=lambda name: TaggedVoice(name, "en"), takes_ipa=True)
    return [piece for piece in reader.read(paragraph.parsed, last=True) if piece.text]


def spoken(book):
    """What a talker is given for each paragraph."""
    return [" ".join(piece.text for piece in pieces(paragraph)) for paragraph in book.paragraphs]


def texts(book):
    return [paragraph.text for paragraph in book.paragraphs]


def chapters(book):
    return [paragraph.chapter for paragraph in book.paragraphs if paragraph.chapter]
