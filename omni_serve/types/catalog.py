"""A voice as lists of voices show it, and the choice of one for a language."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class CatalogVoice:
    """A voice that can be asked for by name. It need not have been downloaded yet."""

    id: str
    languages: tuple[str, ...] = ()
    """The codes of the languages that it speaks, such as "pt". It is empty if nobody can tell."""
    region: str | None = None
    """The country whose accent it has, such as "BR"."""
    num_speakers: int = 1
    alias_of: str | None = None
    """The engine's name for the voice, if `id` is a name from the YAML or the store."""
    supported: bool = True
    """False if the voice is published, but the engine cannot read text for it."""

    @property
    def language(self) -> str | None:
        """The voice's language, unless it speaks several."""
        if len(self.languages) == 1:
            return self.languages[0]
        return None

    def speaks(self, tag: str) -> bool:
        """Whether the voice has the language of a tag such as "pt-BR", and its region if any."""
        language, region = split_language_tag(tag)
        return language in self.languages and (region is None or self.region in (None, region))


def split_language_tag(tag: str) -> tuple[str, str | None]:
    """The language and the region of a tag such as "de", "pt_BR.UTF-8" or "zh-Hans-CN"."""
    language, *subtags = tag.strip().partition(".")[0].replace("_", "-").split("-")
    regions = [subtag.upper() for subtag in subtags if len(subtag) == 2]
    language = language.lower()
    if language in ("nb", "nn"):  # Voices and Whisper both call Norwegian "no".
        language = "no"
    return language, next(iter(regions), None)


def best_for_language(catalog: Iterable[CatalogVoice], tag: str) -> str | None:
    """The name of the first voice that speaks a language, from the tag's region if there is one."""
    language, _ = split_language_tag(tag)
    candidates = [voice for voice in catalog if voice.supported and voice.speaks(language)]
    regional = [voice for voice in candidates if voice.speaks(tag)]
    return next((voice.id for voice in regional or candidates), None)
