import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import eventually
from tercel import Encoder
from tercel.cli.lines import Line, Lines
from test_cli import tercel

TEXTS = ["first line", "châteaux\u2028and more", "x y z"]


def records(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in io.StringIO(result.stdout)]


@pytest.fixture(scope="module")
def expected(tiny_bert):
    return Encoder(tiny_bert).embed(TEXTS)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
@pytest.mark.parametrize("name", ["é t.txt", "t.jsonl"])
def test_files_as_people_save_them(encoding, end, name, tiny_bert, expected, tmp_path):
    lines = [json.dumps({"text": text}, ensure_ascii=False) if "json" in name else text for text in TEXTS]
    (tmp_path / name).write_bytes(end.join([lines[0], "", " \t", *lines[1:]]).encode(encoding))
    result = tercel("embed", tiny_bert, tmp_path / name, "-o", tmp_path / "out.npy")
    assert "2 skipped" in result.stderr
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("t.csv", ",", "utf-8"), ("T.CSV", ";", "utf-8-sig"), ("t.tsv", "\t", "utf-16")],
)
def test_a_table_is_read_by_its_column(name, delimiter, encoding, tiny_bert, tmp_path):
    texts = ['one, "two";\nthree', "", "four"]
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        rows = [["ID", " Body"], ["a", texts[0]], ["", ""], ["b", texts[1]], ["c", texts[2]]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    found = records(tercel("embed", tiny_bert, tmp_path / name, "--field=body", "--device=cpu"))
    assert [(each["line"], each["id"]) for each in found] == [(2, "a"), (5, "b"), (6, "c")]
    assert np.array_equal([each["embedding"] for each in found], Encoder(tiny_bert, "cpu").embed(texts))


def test_a_table_with_excels_first_line_and_spaces_after_its_commas(tmp_path):
    (tmp_path / "t.csv").write_text('sep=,\nid, text\n1, "a, b"\n')
    assert list(Lines(tmp_path / "t.csv", None)) == [Line(3, "a, b", "1")]


def test_json_lines_keep_ids_and_report_cuts(tiny_bert, expected):
    lines = [{"id": "a", "body": TEXTS[0]}, "a " * 99]
    result = tercel("embed", tiny_bert, "-", "--field=body", stdin="\n\n".join(map(json.dumps, lines)))
    first, second = records(result)
    assert first == {"line": 1, "id": "a", "embedding": pytest.approx(expected[0].tolist(), abs=2e-2)}
    assert (second["line"], second["truncated"]) == (3, True)
    assert "Cut to 64 tokens: 1, at line 3" in result.stderr


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.txt", b"a\n" + b"a " * 99, "line 2 of {} is longer than the limit of 64 tokens"),
        ("t.txt", b" \n\n", "there is no text in {}"),
        ("t.txt", b"a\n\ncaf\xe9", "line 3 of {} is not valid UTF-8"),
        ("t.txt", b"a" * (2**24 + 1), "line 1 of {} is longer than the limit of 16777216 characters"),
        ("t.jsonl", b'"a"\n{"text": ', "line 2 of {} is not valid JSON"),
        ("t.jsonl", b'{"text": "a", "id": NaN}', "line 1 of {} is not valid JSON"),
        ("t.jsonl", b"[" * 100_000, "line 1 of {} is not valid JSON"),
        ("t.json", b'["a", "b"]', "line 1 of {} is a JSON array"),
        ("t.jsonl", b'{"body": "a"}', "line 1 of {} has no text in the field 'text'"),
        (
            "t.csv",
            b"id,body\n1,a",
            "has no column 'text': name one with --field. As the header, this line names 'id', 'body'",
        ),
        ("t.csv", b"id,text\n1,a\n2,b, c", "line 3 of {} has 3 cells, and the header has 2"),
        ("t.csv", b'id,text\n1,"a\n2,b', "line 2 of {} starts a row that is not valid CSV"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_and_the_old_output_is_kept(name, data, message, tiny_bert, tmp_path):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "out.npy").write_text("old")
    result = tercel("embed", tiny_bert, tmp_path / name, "-o", tmp_path / "out.npy", "--too-long=refuse")
    assert result.returncode == 1
    assert message.format(tmp_path / name) in result.stderr
    assert (tmp_path / "out.npy").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_long_last_line_is_refused_before_any_vector_is_printed(tiny_bert, tmp_path):
    (tmp_path / "t.txt").write_text("a\n" * 20_000 + "a " * 99)
    result = tercel("embed", tiny_bert, tmp_path / "t.txt", "--too-long=refuse")
    assert (result.returncode, result.stdout) == (1, "")
    assert "line 20001" in result.stderr


def test_a_signal_or_a_full_disk_ends_it_cleanly(tiny_bert, tmp_path):
    command = [sys.executable, "-m", "tercel", "embed", tiny_bert, "-"]
    with subprocess.Popen([*command, "-o", tmp_path / "v.npy"], stdin=subprocess.PIPE) as process:
        eventually(lambda: list(tmp_path.iterdir()))
        process.terminate()
        assert (process.wait(60), list(tmp_path.iterdir())) == (143, [])
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, input="a", stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.splitlines()[1:]) == (
        1,
        ["tercel: [Errno 28] No space left on device"],
    )


def test_many_lines_stay_in_order_in_flat_memory(tiny_bert, tmp_path):
    def line(number):
        return " ".join(str(number))  # of few words, because the tokenizer has a cache that new ones fill

    def peak_kilobytes(count):
        (tmp_path / "t.txt").write_text("\n".join(map(line, range(count))))
        command = [
            "-m",
            "tercel",
            "embed",
            tiny_bert,
            tmp_path / "t.txt",
            "-o",
            tmp_path / "v.npy",
            "--device=cpu",
        ]
        # A child's peak starts at its parent's size, so the parent must be small.
        measure = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
        return int(
            subprocess.check_output([sys.executable, "-c", measure, sys.executable, *map(os.fspath, command)])
        )

    assert peak_kilobytes(10_000) * 1.03 > peak_kilobytes(100_000)
    some = range(0, 100_000, 997)
    assert np.array_equal(np.load(tmp_path / "v.npy")[some], Encoder(tiny_bert, "cpu").embed(map(line, some)))
