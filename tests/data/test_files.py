import json

import pyarrow
import pyarrow.parquet
import pytest

from optimum.intel.neural_compressor.data.files import read_file
from optimum.intel.neural_compressor.data.windows import token_windows

A, B = "The river rose, and fast", "The café moved up the hill"
ROWS = [{"id": 1, "text": A}, {"id": 2, "text": B}]
LINES = "\n\n".join(map(json.dumps, ROWS))


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("windows_style", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"{A}\n\n{B}"),
        ("A.MD", f"{A}\n\n{B}"),
        ("a.jsonl", LINES),
        ("lines.json", LINES),
        ("rows.json", json.dumps(ROWS, indent=1)),
        ("strings.json", json.dumps([A, B])),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("columns.json", json.dumps({"id": [1, 2], "text": [A, B]})),
        ("a.csv", f'id,text\n1,"{A}"\n2,{B}\n'),
        ("semicolons.csv", f"score;review\n1,5;{A}\n\n;\n2,5;{B}\n"),
        ("spaced.csv", f'id, text\n1, "{A}"\n2, {B}\n'),
        ("titled.csv", f'Our report,\n\nid,review\n1,"{A}"\n2,{B}\n'),
        ("indexed.csv", f',review\n0,"{A}"\n1,{B}\n'),
        ("joined.csv", f'id,text\n1,"{A}"\nid,text\n2,{B}\n'),
        ("declared.csv", f"sep=;\ntext\n{A}\n{B}\n"),
        ("unnamed.csv", f'0,1\n"{A}",pos\n{B},neg\n'),
        ("snake-case.csv", f"review_body\n{A}\n{B}\n"),
        ("one-column.csv", f"text\n{A}\n{B}\n"),
        ("bare-lines.csv", f"{A}\n{B}\n"),
        ("no-header.csv", f'"{A}",pos\n{B},neg\n'),
        ("no-header.tsv", f"{A}\t0\n{B}\t1"),
        ("quoted.tsv", f'"id"\t"text"\n1\t"{A}"\n2\t"{B}"\n'),
    ],
)
def test_every_way_to_save_the_same_rows_reads_the_same(text_of, save, name, content, windows_style):
    if windows_style:
        content = "\ufeff" + content.replace("\n", "\r\n")
    assert text_of(save(name, content)) == f"{A}\n\n{B}"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.json", "a.jsonl"])
def test_files_from_excel_and_windows_are_read(text_of, save, notices, name, encoding):
    text = "The café by the river was “very naïve” and it cost us €5 to get in"
    content = text if name == "a.txt" else f'{{"text": "{text}"}}\r\n' if "json" in name else f"text\r\n{text}\r\n"
    assert text_of(save(name, content.encode(encoding))) == text
    assert ["cp1252" in notice for notice in notices()] == [True] * (encoding == "cp1252")


def test_utf8_is_read_however_many_control_characters_it_has(save):
    log = f"\x1b[32m{B}\x1b[0m\n" * 9
    assert "".join(read_file(save("a.txt", log))) == log


def test_utf8_is_read_far_behind_a_start_of_ascii_and_other_bytes_there_are_refused(save):
    start = f"{A}\n".encode() * 50_000
    assert "".join(read_file(save("a.txt", start + B.encode()))).endswith(B)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        list(read_file(save("a.txt", start + B.encode("cp1252"))))


@pytest.mark.parametrize(
    "first",
    ["terrible", "go away", "terrible\t0", "terrible\tawful", "terrible\t", "content\t7", "nice, content", "2024"],
)
def test_a_file_without_a_header_loses_no_line(save, first):
    ending = "" if "\t" not in first else "\t1" if first[-1].isdigit() else "\tgood"
    lines = [first, B + ending, B + " again" + ending, B + " at last" + ending]
    assert ["\t".join(row.values()) for row in read_file(save("a.tsv", "\n".join(lines)))] == lines


@pytest.mark.parametrize(
    ("header", "lines"),
    [
        (["Kommentar", "Sterne"], [f"{B},4", f"{B},5"]),
        (["Kommentar", "Stimmung"], [f"{B},gut", f"{B},schlecht"] * 4 + [f"{B},Gut ", f"{B},SCHLECHT"]),
        (["Kommentar", "Sterne"], [f"{B},2.5E-01", f"{B},1e3"]),
        (["Kommentar", "Sterne"], [f"{B},#DIV/0!", *[f"{B},4"] * 9]),
        (["Frage", "Antwort"], [f"{B},{B}"]),
    ],
)
def test_a_header_of_unknown_names_is_told_by_the_columns_below_and_named(save, notices, header, lines):
    rows = list(read_file(save("a.csv", "\n".join([",".join(header), *lines]))))
    assert (list(rows[0]), len(rows)) == (header, len(lines))
    assert f"the header {header[0]!r}, {header[1]!r}" in notices()[0]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", f"Our report\nid,text\n1,{B}", "'Our report' above its header"),
        ("a.csv", f"text\n{B}\ntext\n{B}", "repeats its header"),
        ("a.csv", f"Kommentar\n{B}", "'Kommentar' in"),
        ("a.json", json.dumps({"preface": A, "data": [B]}), "'preface' is not used"),
    ],
)
def test_what_is_left_out_of_a_file_or_is_in_doubt_is_named(text_of, save, notices, name, content, said):
    text_of(save(name, content))
    assert said in notices()[0]


def test_parquet_is_read_without_leaving_files(text_of, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert text_of(str(tmp_path / "a.parquet")) == f"{A}\n\n{B}"
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


@pytest.mark.parametrize(
    "texts",
    [['"No" she said to him', '"All of it quoted"'], ['"opened and never closed', 'and closed much later"', B]],
)
def test_quotes_in_a_raw_tsv_file_are_text(text_of, save, texts):
    assert text_of(save("a.tsv", "".join(f"{text}\t1\n" for text in texts))) == "\n\n".join(texts)


def test_quotes_in_a_spreadsheets_tsv_file_are_syntax(text_of, save):
    assert text_of(save("a.tsv", 'text\tid\n"say ""no""\ntwice"\t1\n')) == 'say "no"\ntwice'


@pytest.mark.parametrize("label", ["1", "good"])
def test_a_short_first_row_is_not_taken_for_a_header(text_of, save, label):
    assert text_of(save("a.tsv", f"fine\t{label}\n{A}\t{label}\n{B}\t{label}\n")) == f"fine\n\n{A}\n\n{B}"


def test_columns_without_a_header_are_chosen_by_number(text_of, save):
    assert text_of(save("a.tsv", f"{A}\t{B}\n"), "2") == B


def test_a_cell_may_hold_a_long_document(plain_tokenizer, save):
    (window,) = token_windows(save("a.csv", "text\n" + " river" * 30_000), plain_tokenizer, 1, 2)
    assert plain_tokenizer.decode(window) == " river river"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_the_end_of_a_large_file_is_never_reached(plain_tokenizer, save, name):
    path = save(name, f'"{B}"\n'.encode() * 50_000 + b"\xff")
    assert len(token_windows(path, plain_tokenizer, 4, 64)) == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *((f"empty.{suffix}", "", "no text") for suffix in ("txt", "csv", "tsv", "json", "jsonl")),
        ("blank.txt", " \n" * 50, "no text"),
        ("header.csv", "id,text\n", "no text"),
        ("russian.txt", "Река поднялась, и город переехал выше".encode("cp1251"), "looks like cp1251"),
        ("japanese.csv", "text\n川が増水して、町は丘の上に移りました".encode("cp932"), "looks like cp932"),
        ("binary.txt", bytes(range(256)), "bytes that are not utf-8"),
        ("titled.csv", f"Our report\ntext\n{B}\n", "not clear whether 'text' is its header"),
        ("twice.csv", f"text,text\n{B},{B}\n", r"not clear which of the columns 'text', 'text \(2\)'"),
        ("ragged.csv", f"id,text\n1,{B}\n2,{A}\n", "line 3 is malformed"),
        ("unclosed.csv", f'id,text\n1,"{A}\n', "line 2 is malformed"),
        ("a.jsonl", '"the river"\n{"text": ', "line 2 is not JSON"),
        ("a.json", '["the river",', "not JSON"),
        ("number.json", "12", "found int"),
        ("a.parquet", "text", "not Parquet"),
        ("a.pkl", b"\x80\x04", "pickles can run code"),
        ("a.docx", "text", "extension is not a known one"),
    ],
)
def test_a_bad_file_is_named_with_its_fault_in_one_line(text_of, save, name, content, cause):
    with pytest.raises(ValueError, match=rf"^Can't read '.*{name}': .*{cause}.*$"):
        text_of(save(name, content))


def test_a_folder_is_refused(text_of, tmp_path):
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        text_of(tmp_path)
