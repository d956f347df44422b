"""The language that a document declares, and the voice that reads it."""

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from omni_serve.cli import main
from omni_serve.errors import InvalidRequest


@pytest.mark.parametrize(
    ("declared", "tag"),
    [
        ("de", "de"),
        ("PT_BR", "pt-BR"),
        ("ger", "de"),
        ("English", "en"),
        ("und", None),
        ("?", None),
    ],
)
def test_each_format_declares_a_language(read, read_epub, declared, tag):
    assert read("a.html", f'<html lang="{declared}"><p>So.').language == tag
    assert read("a.md", f"---\nlang: '{declared}'\n---\nSo.").language == tag
    assert read_epub("<p>So.</p>", metadata=f"<language>{declared}</language>").language == tag


def test_a_docx_has_the_language_of_most_of_its_text(tmp_path, read):
    document = docx.Document()
    document.add_paragraph("Hello.")
    run = document.add_paragraph().add_run("Guten Morgen.")
    run._r.get_or_add_rPr().append(parse_xml(f'<w:lang {nsdecls("w")} w:val="de-DE"/>'))
    document.save(tmp_path / "a.docx")
    assert read("a.docx").language == "de-DE"


@pytest.fixture
def voice_of_run(workspace, capsys):
    def voice_of_run(language, *flags):
        (workspace.path / "a.html").write_text(f'<html lang="{language}"><p>Ja.')
        workspace.made = []
        assert main(["run", "--document=a.html", "--output-wav=out", *flags]) == 0
        return workspace.manifest()[-1]["voice"]

    return voice_of_run


@pytest.mark.parametrize(
    ("language", "config", "prefix"),
    [("de", "default", "de_DE-"), ("pt-BR", "default", "pt_BR-"), ("fr", "kokoro", "ff_")],
)
def test_a_document_gets_a_voice_for_its_language(
    voice_of_run, workspace, language, config, prefix
):
    assert voice_of_run(language, f"--config={config}").startswith(prefix)
    voice_of_run(language, f"--config={config}", "--resume")
    assert workspace.made == []


@pytest.mark.parametrize(
    ("language", "flags", "advice"),
    [
        ("de", ["--voice=fable"], "--voice de_DE-"),
        ("de", ["--set=voice=en_US-ljspeech-medium"], "--voice de_DE-"),
        ("tlh", [], "no voice for it"),
        ("en-GB", [], None),
    ],
)
def test_a_chosen_voice_stays_with_a_warning(voice_of_run, caplog, language, flags, advice):
    assert voice_of_run(language, *flags) in (None, "fable")
    assert advice in caplog.text if advice else "declares" not in caplog.text


def test_a_folder_that_was_begun_in_another_voice_is_not_remade(voice_of_run, workspace, caplog):
    voice_of_run("")
    assert voice_of_run("de", "--resume") is None
    assert workspace.made == []
    assert "begun in that voice" in caplog.text
    assert voice_of_run("de", "--overwrite").startswith("de_DE-")


def test_the_notice_names_the_flag_that_keeps_the_usual_voice(voice_of_run, caplog):
    voice_of_run("de")
    usual_voice = caplog.text.partition("give --voice ")[2].split()[0]
    assert usual_voice.startswith("en_US-")
    assert voice_of_run("de", f"--voice={usual_voice}", "--overwrite") == usual_voice


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "download --set voice=de_DE-"), (["--voice=fable"], "error: --voice: no network")],
)
def test_a_voice_that_cannot_be_fetched_blames_the_flag_only_if_it_was_given(
    workspace, monkeypatch, capsys, flags, message
):
    def stream(*args, **options):
        raise InvalidRequest("no network", "voice")

    monkeypatch.setattr("tests.batch.tones.ToneClient.stream", stream)
    (workspace.path / "a.html").write_text('<html lang="de"><p>Ja.')
    assert main(["run", "--document=a.html", "--output-wav=out", *flags]) != 0
    assert message in capsys.readouterr().err
