"""Prompt files as people save them, and the names that prompts give to files."""

import json
import os
from pathlib import Path

import pytest

from specforce.jobs import read_prompts
from specforce.jobs.job import file_stem

pytestmark = pytest.mark.quick
TWO = [["a fox, running"], ["a café"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    lines = ["", " a café\u2028door ", '{"Prompts": ["one", "two"]}', "  ", '{"prompt": "three"}', "{curly} words"]
    (path := tmp_path / "Prompts.TXT").write_text("\n".join(lines), encoding, newline=newline)
    assert read_prompts(path) == [["a café\u2028door"], ["one", "two"], ["three"], ["{curly} words"]]


@pytest.mark.parametrize(
    "name, text, videos",
    [
        ("p.txt", "# foxes\na fox, running\n  # and cafés\na café", TWO),
        ("p.txt", '[x] a fox\n"quoted" text, glowing', [["[x] a fox"], ['"quoted" text, glowing']]),
        ("p.json", json.dumps({"prompts": ["one", "two"]}, indent=4), [["one", "two"]]),
        ("p.txt", json.dumps({"prompts": ["one", "two"]}, indent=4), [["one", "two"]]),
        ("p.json", json.dumps(["a fox, running", {"id": 7, "prompt": "a café"}], indent=1), TWO),
        ("p.csv", 'id,Caption\r\n1,"a fox, running"\r\n,\r\n2,a café\r\n', TWO),
        ("p.CSV", "\ufeff#;prompt ;note\n1;a fox, running;\n2;a café;x", TWO),
        ("p.txt", "# exported\nid\tprompt\n1\ta fox, running\n2\ta café", TWO),
        ("p.csv", 'prompt\n"two\nlines"\n', [["two\nlines"]]),
    ],
)
def test_comments_json_and_tables(tmp_path, name, text, videos):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == videos


REFUSED = {
    "no prompt": ("p", b"\n# nothing\n"),
    "line 2": ("p", b'a\n{"prompts": []}'),
    "byte 3": ("p", b"caf\xe9"),
    "zero bytes": ("p", b"abc\0def"),
    "line 1 must hold": ("p", b'{\n  "prompts": ["a",]\n}'),
    "sets image_name": ("p.csv", b"image_name,caption\n1.png,a fox"),
    "sets duration": ("p.csv", b"id,prompt,duration\n1,a fox,10"),
    "sets file_name": ("p.json", b'[{"prompt": "a fox", "file_name": "fox.png"}]'),
    "a length in brackets": ("p.txt", b"a fox runs[5s] | a fox sleeps[10s]"),
    "line 1 must hold one prompt, or valid JSON": ("p.txt", b'["a fox", "a dog",]'),
    "a Markdown fence": ("p.txt", b'```json\n["a fox"]\n```'),
    "sets seed": ("p", b'{"prompt": "a", "seed": 3}\n{"prompt": "b"}'),
    "line 3: it has more cells": ("p.csv", b"prompt\nan owl\na fox, running"),
    "line 2 must hold one": ("p.csv", b"id,prompt\n1,"),
    "names a column": ("p.csv", b"1.png,a fox"),
    "line 2: a prompt must have at most 100,000": ("p", b"a\n" + b"word " * 30_000),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_is_refused(tmp_path, message):
    name, content = REFUSED[message]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


def test_prompts_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"one\ntwo\n")
    os.close(writer)
    assert read_prompts(Path(f"/dev/fd/{reader}")) == [["one"], ["two"]]
    os.close(reader)


def test_any_prompt_gives_a_file_name_of_its_own(monkeypatch):
    stems = [file_stem(text) for text in ("../a/b", "..\\a\\b", "-x", "é" * 300, "é" * 301, "a fox, running")]
    assert len(set(stems)) == 6 and stems[-1] == "a fox, running"
    assert all(len(stem.encode()) <= 220 and stem[0] not in ".-" and "/" not in stem for stem in stems)
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert file_stem("a \u2014 b").isascii() and file_stem("a \u2014 b") != file_stem("a é b")


def test_a_path_may_be_text_and_labels_are_passed_over(tmp_path):
    (tmp_path / "p.csv").write_text(",Unnamed: 0,id,Category,prompt\n0,0,7,animals,a fox [red] | at dusk")
    assert read_prompts(str(tmp_path / "p.csv")) == [["a fox [red] | at dusk"]]
