import pytest

from icefeed.formats.notes import Note, NoteKind


@pytest.mark.parametrize("kind", NoteKind)
def test_a_note_is_read_back_from_the_ledger_as_it_was_made(kind):
    check = "positive" if kind == NoteKind.BROKEN_CHECK else None
    note = Note(kind, "'a: b', from line 3", check)

    assert Note.parse(str(note)) == note


def test_a_note_of_another_release_keeps_its_words():
    assert str(Note.parse("some other kind: a: b")) == "some other kind: a: b"
