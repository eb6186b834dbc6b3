import json

import pyarrow
import pyarrow.parquet
import pytest

from optimum.intel.neural_compressor.text.windows import token_windows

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
        ("latin.txt", B.encode("latin-1"), "not UTF-8"),
        ("wide.csv", "text\nriver".encode("utf-16-le"), "not UTF-8"),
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
