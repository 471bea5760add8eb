"""Data as people have it reads as the clean file does, or gets one line that says why not."""

import csv
import gzip
import io
import json
import tracemalloc
import zipfile

import datasets
import pandas as pd
import pytest
import transformers
from matplotlib.figure import Figure

from tests.models import save_with_tokenizer
from varattn.cli import files
from varattn.cli.console import UsageError
from varattn.cli.data import Data
from varattn.cli.pretrained import ByteTokenizer

ROWS = [
    {"prompt": 'Say "a, b; c"\tand\nmore ', "completion": "é\u2028"},
    {"prompt": "NA", "completion": "007"},
    {"prompt": " 1.50", "completion": "null"},
]
TEXTS = [row["prompt"] + row["completion"] for row in ROWS]


def texts(source, **how):
    return [bytes(ids[:-1]).decode() for ids in Data(str(source), **how).token_ids(ByteTokenizer())]


def as_table(delimiter, header=("prompt", "completion")):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "clean.jsonl": LINES,
    "blank rows.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "capitals.JSONL": LINES.replace('"prompt"', '"Prompt"'),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented rows.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.jsonl": LINES.replace("}\n", "}", 1),
    "gaps.json": json.dumps([{"score": float("nan"), **row} for row in ROWS], indent=2),
    "last comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "gaps.jsonl": LINES.replace("{", '{"score": NaN, "id": 99999999999999999999999, '),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "pandas indented.json": pd.DataFrame(ROWS).to_json(indent=2),
    "pandas table.json": pd.DataFrame(ROWS).to_json(orient="table"),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(lineterminator="\n"),
    "clean.csv": as_table(","),
    "semicolons.csv": as_table(";"),
    "hint.csv": "sep=;\n" + as_table(";"),
    "title.csv": "My export,\n\n" + as_table(",", (" PROMPT", "Completion ")) + ",\n\n",
    "clean.tsv": as_table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_ordinary_variations_read_alike(tmp_path, name):
    in_cells = name.endswith("sv")  # JSON escapes a text's own line endings
    for mark, encoding in (("", "utf-8"), *(("\ufeff", f"utf-{x}") for x in (8, "16-le", "16-be"))):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(
                (mark + FILES[name].replace("\n", newline)).encode(encoding)
            )
            assert texts(tmp_path / name) == [
                x.replace("\n", newline) if in_cells else x for x in TEXTS
            ]
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert texts(tmp_path / f"{name}.gz") == TEXTS


def test_what_is_skipped_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text(FILES["title.csv"] + as_table(","))
    data = Data(str(tmp_path / "a.csv"))
    assert len(list(data.token_ids(ByteTokenizer()))) == 6
    assert data.description()["skipped"] == {
        "lines above the header": 1,
        "blank rows": 2,
        "repeats of the header": 1,
    }


def test_parquet_folders_and_hub_names(tmp_path, monkeypatch):
    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows, test=rows.take(1)).save_to_disk(tmp_path / "two")
    assert [texts(tmp_path / name) for name in ("a.parquet", "one", "two")] == [TEXTS] * 3
    assert texts(next((tmp_path / "one").glob("*.arrow"))) == TEXTS
    assert texts(tmp_path / "two", split="test") == TEXTS[:1]
    with pytest.raises(UsageError, match="has the splits"):
        texts(tmp_path / "two", split="dev")
    with pytest.raises(UsageError, match="cannot read some/name"):  # the tests are offline
        texts("some/name")
    served = {("some/name", "part", "test"): rows.to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *x, split, streaming: served[(*x, split)])
    assert texts("some/name", subset="part", split="test") == TEXTS


@pytest.mark.parametrize(
    ("row", "columns", "want"),
    [
        ({"text": "a", "id": None}, None, "a"),
        ({"text": "a", "prompt": "b", "completion": 4}, None, "b4"),
        ({"Q": "a", "A": "b", "text": "c"}, ["q", "A"], "ab"),
        (
            {"instruction": "a", "input": "", "output": "b"},
            None,
            "### Instruction:\na\n\n### Response:\nb",
        ),
    ],
)
def test_columns(tmp_path, row, columns, want):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert texts(tmp_path / "a.jsonl", columns=columns) == [want]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_chats_and_token_ids(tmp_path, name):
    def ids(**row):
        frame = datasets.Dataset.from_list([row])
        if name == "a.csv":  # as pandas writes lists
            (tmp_path / name).write_text(
                ",".join(row) + "\n" + ",".join(f'"{x}"' for x in row.values())
            )
        else:
            frame.to_json(tmp_path / name)
        return list(Data(str(tmp_path / name)).token_ids(tokenizer))

    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(tmp_path / "model"))
    chat = [{"role": "user", "content": "a?"}, {"role": "assistant", "content": "b"}]
    assert ids(input_ids=[5, 6]) == [[5, 6]]
    with pytest.raises(UsageError, match="no chat template"):
        ids(messages=chat)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}={{ m.content }}.{% endfor %}"
    want = [tokenizer("user=a?.assistant=b.")["input_ids"]]
    assert ids(messages=chat) == ids(prompt=chat[:1], completion=chat[1:]) == want
    assert (
        ids(conversations=[{"from": "human", "value": "a?"}, {"from": "gpt", "value": "b"}]) == want
    )


FIRST = b'{"prompt": "a", "completion": "b"}\n'
HEADER = b"prompt,completion\n"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", FIRST + b'{"prompt": "a"\n' + FIRST, "line 2: parse error"),
        ("a.jsonl", FIRST + b"[1]", "line 2: each row must be an object"),
        ("a.jsonl", FIRST + b'{"prompt": "a"}', 'line 2: no "completion"'),
        ("a.jsonl", FIRST + b'{"prompt": null, "completion": "a"}', 'line 2: "prompt" is null'),
        ("a.jsonl", FIRST + b'{"prompt": "", "completion": ""}', "line 2: there is no text"),
        ("a.jsonl", FIRST + FIRST.replace(b'"a"', b'"\\ud83d"'), "line 2: the text holds half"),
        ("a.jsonl", FIRST + FIRST.replace(b'"a"', b'"\xe9"'), "line 2: not valid UTF-8"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', 'line 1: there are two columns named "text"'),
        ("a.jsonl", b'{"text": "a", "text": "b"}', 'line 1: there are two columns named "text"'),
        ("a.jsonl", b'{"question": "a"}', "line 1: none of the columns ['question']"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "it must hold whole numbers"),
        ("a.jsonl", b'{"text": ' + b"[" * 9999, "line 1: maximum recursion"),
        ("a.jsonl", b'{"turns": [{"text": "a"}]}\n' * 2, "none of the columns ['turns']"),
        ("a.jsonl", b" \n", "has no examples"),
        ("a.json", b"[" + FIRST + b",", "row 2: parse error: premature EOF"),
        ("a.json", b"[" + FIRST + FIRST + b"]", "row 2: parse error: after array element"),
        ("a.csv", HEADER + b'"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells and the header 2"),
        ("a.csv", HEADER + b'a,b\n"c,d\n', "line 3: a quote is not closed"),
        ("a.csv", HEADER + b"\xe9,b\n", "line 2: not valid UTF-8"),
        ("a.csv", b"question;answer\na;b\n", "line 1: none of the columns ['question', 'answer']"),
        ("a.csv", b"body,kind\na,text\nb,code\n", "line 1: none of the columns ['body', 'kind']"),
        ("a.jsonl", FIRST.decode().encode("utf-32"), "line 1: not valid UTF-8; save the file as"),
        ("a.csv", HEADER.decode().encode("utf-16-be"), "line 1: not valid UTF-8; save the file as"),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="split").encode(), "an object a row"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}', "each of the 2 ids"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [0, 0]}', "not all 0"),
        ("a.csv", b"input_ids\n[ 1  2 ... 98 99]\n", "NumPy printed it; save as JSON Lines"),
        *(
            (name, LFS, "a Git LFS pointer")
            for name in ("a.parquet", "a.csv", "a.jsonl", "a.csv.gz")
        ),
        ("a.txt", HEADER + b"a,b\n", "line 1: this is not JSON"),
        ("a.csv.tar.gz", gzip.compress(b""), "a tar archive"),
        ("a.parquet.gz", gzip.compress(b"PAR1"), "a compressed Parquet file"),
        ("a.tsv", b'text\n"Hello\nnothing is ""\nhe is 5"\n', "line 2: a quote joins lines"),
        ("a.xlsx", b"PK\x03\x04", "an Excel workbook"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "Zstandard"),
        ("a.jsonl", gzip.compress(FIRST), "compressed with gzip"),
        ("a.parquet", b"no such thing", "cannot read"),
        ("a.jsonl.gz", gzip.compress(FIRST)[:-9], "cannot read"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_broken_file_gets_one_line(command, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    code, out, err = command("compare", "--data", tmp_path / name)
    assert (code, out, err.count("\n"), name in err, words in err) == (2, "", 1, True, True), err


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [("a.jsonl", '{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a\n")],
)
def test_a_huge_row_is_refused_without_reading_it_all(tmp_path, monkeypatch, name, start, piece):
    monkeypatch.setattr(files, "MOST_CHARACTERS", 1000)
    (tmp_path / name).write_text(start + piece * 20_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"line [12]: (it has over|a quote is not closed)"):
            texts(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "indented.json", "a.csv"])
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, name):
    def peak(count):
        rows = [{"text": f'{i}é": NaN' + "a" * 300, "score": float("nan")} for i in range(count)]
        written = {
            "a.jsonl": "\n".join(map(json.dumps, rows)),
            "a.csv": "text\r\n" + "".join(f"{row['text']}\r\n" for row in rows),
        }
        array = json.dumps(rows, indent=None if name == "a.json" else 1)
        (tmp_path / name).write_bytes(written.get(name, array).encode())
        tracemalloc.start()
        try:
            found = Data(str(tmp_path / name)).token_ids(ByteTokenizer())
            assert all(
                bytes(x[:-1]).decode() == y["text"] for x, y in zip(found, rows, strict=True)
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(files, "MOST_CHARACTERS", 1000)
    assert peak(2000) > 0.8 * peak(12000)


def counted(path, **how):
    data = Data(str(path), **how)
    return [len(ids) for ids in data.token_ids(ByteTokenizer())], data.description()


def saved(folder, kind, rows):
    path = folder / f"a.{kind.split()[-1]}"
    if kind == "pandas csv":
        pd.DataFrame(rows).to_csv(path)
    else:
        getattr(datasets.Dataset.from_list(rows), f"to_{kind}")(path)
    return path


each_kind = pytest.mark.parametrize("kind", ["json", "csv", "pandas csv", "parquet"])


@each_kind
def test_pads_are_not_counted(tmp_path, kind):
    rows = [
        {
            "input_ids": [5, 0, 0, 0],
            "attention_mask": [1, 0, 0, 0],
            "labels": [5, -100, -100, -100],
        },
        {"input_ids": [0, *range(1, 61)], "attention_mask": [0] + [1] * 60, "labels": [1] * 61},
    ]
    lengths, about = counted(saved(tmp_path, kind, rows))
    assert (lengths, about["left_out"]) == ([1, 60], ["labels"])


@each_kind
def test_chosen_columns_of_ids_and_of_lengths(tmp_path, kind):
    rows = [{"ids": [101, 202, 303], "length": 500, "note": x} for x in ("[1]", "a", "7", "b")]
    path = saved(tmp_path, kind, rows)
    assert counted(path, columns=["ids"])[0] == [3] * 4
    assert counted(path, columns=["length"])[0] == [500] * 4
    assert texts(path, columns=["note"]) == ["[1]", "a", "7", "b"]


def test_lengths_need_no_tokenizer_and_cannot_be_trained_on(command, tmp_path):
    (path := tmp_path / "a.csv").write_text("length\n500\n20.0\n")
    assert "2 examples, 520 tokens" in command("profile", path, "--columns", "length")[1]
    assert "only lengths" in command("compare", "--data", path, "--columns", "length")[2]
    path.write_text("length\n-5\n500\n20\n")
    assert "line 2" in command("profile", path, "--columns", "length")[2]


@pytest.fixture
def chats(tmp_path):
    """Renders a file's chats with a template that shows each part."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(tmp_path / "model"))
    tokenizer.chat_template = (
        "{% for t in tools or [] %}tool={{ t.name }}.{% endfor %}"
        "{% for m in messages %}{{ m.role }}={{ m.content }}.{% endfor %}"
    )
    return lambda path: [
        "".join(tokenizer.convert_ids_to_tokens(x)) for x in Data(str(path)).token_ids(tokenizer)
    ]


def said(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


@each_kind
def test_a_chats_system_prompt_and_tools(tmp_path, chats, kind):
    rows = [
        {"messages": said("a", "b"), "system": "s", "tools": json.dumps([{"name": "f"}])},
        {"messages": said("c"), "system": None, "tools": None},
    ]
    assert chats(saved(tmp_path, kind, rows)) == ["tool=f.system=s.user=a.assistant=b.", "user=c."]


@pytest.mark.parametrize("kind", ["json", "pandas csv", "parquet"])
def test_alpacas_system_prompt_and_history(tmp_path, kind):
    row = {"instruction": "c", "output": "d", "system": "s", "history": [["it's", 'b\n"']], "id": 1}
    path = saved(tmp_path, kind, [row, row | {"system": "", "history": []}])
    last = "### Instruction:\nc\n\n### Response:\nd"
    assert texts(path) == [f"s\n\n### Instruction:\nit's\n\n### Response:\nb\n\"\n\n{last}", last]
    assert counted(path)[1]["left_out"] == ["id"]
    assert counted(path, columns=["output"])[1]["left_out"] == [
        "instruction",
        "system",
        "history",
        "id",
    ]


def test_tools_and_a_history_in_prose(tmp_path):
    row = {"prompt": "a", "completion": "b", "tools": "search", "history": "earlier"}
    assert texts(saved(tmp_path, "json", [row])) == ["search\n\nearlier\n\nab"]


def test_a_column_that_is_left_out_is_named_even_if_it_comes_late(command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1]}\n{"input_ids": [1], "\\u001b[2Jx": 1}')
    assert "left out: \\x1b[2jx" in command("profile", tmp_path / "a.jsonl")[1]


@each_kind
def test_a_preference_is_two_examples(tmp_path, chats, kind):
    row = {"prompt": "a", "chosen": "bb", "rejected": "c"}
    assert texts(saved(tmp_path, kind, [row])) == ["abb", "ac"]
    b, c = said("a", "b"), said("a", "c")
    for row in (
        {"prompt": b[:1], "chosen": b[1:], "rejected": c[1:]},
        {"prompt": "a", "chosen": b, "rejected": c},
        {"chosen": b, "rejected": c},
    ):
        assert chats(saved(tmp_path, kind, [row])) == ["user=a.assistant=b.", "user=a.assistant=c."]


@pytest.mark.parametrize("extra", ["", "\t1"])
@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_a_stray_quote_that_joins_a_tsvs_rows_is_refused(tmp_path, extra, between):
    lines = ["text" + "\tid" * bool(extra), *(x + extra for x in ('"Hello', "b", 'he is 5"', "d"))]
    (tmp_path / "a.tsv").write_text(between.join(lines))
    with pytest.raises(UsageError, match=r"line [23]: a quote joins lines"):
        counted(tmp_path / "a.tsv")
    (tmp_path / "a.tsv").write_text('text\tid\n"Hello\nb"\t1\n')
    assert texts(tmp_path / "a.tsv") == ["Hello\nb"]


def test_a_csvs_quotes_hold_even_where_each_line_could_be_a_row(tmp_path, capsys):
    (tmp_path / "a.csv").write_text('text,id\n"a, b\nc",1\n')
    assert texts(tmp_path / "a.csv") == ["a, b\nc"]
    assert "warning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "want"),
    [("text\na, b; c\td|e\n", "a, b; c\td|e"), ("id;text;size, in cm\n1;a, b;2\n", "a, b")],
)
def test_a_delimiter_inside_a_cell_or_a_name(tmp_path, content, want):
    (tmp_path / "a.csv").write_text(content)
    assert texts(tmp_path / "a.csv") == [want]


@pytest.mark.parametrize(
    "name", ["a.pq", "a.parquet.gzip", "a.feather", "a.csv.zip", "a.csv.bz2", "a.jsonl.xz"]
)
def test_what_pandas_writes(tmp_path, name):
    frame, path = pd.DataFrame(ROWS), tmp_path / name
    if ".csv" in name:
        frame.to_csv(path)
    elif ".jsonl" in name:
        frame.to_json(path, orient="records", lines=True)
    elif name == "a.feather":
        frame.to_feather(path)
    else:
        frame.to_parquet(path, compression="gzip")
    assert texts(path) == TEXTS


def test_an_archive_is_read_by_its_one_members_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("data/train.csv", FILES["clean.csv"])
        archive.writestr("__MACOSX/._train.csv", "")
    assert texts(tmp_path / "archive.zip") == TEXTS
    with zipfile.ZipFile(tmp_path / "a.jsonl.zip", "w") as archive:
        for name in ("train.jsonl", "test.jsonl"):
            archive.writestr(name, LINES)
    with pytest.raises(UsageError, match=r"ZIP archive of \['train.jsonl', 'test.jsonl'\]"):
        texts(tmp_path / "a.jsonl.zip")


@pytest.mark.parametrize("second", [{"input_ids": [2]}, {}])
def test_a_huge_name_is_shortened(command, tmp_path, second):
    rows = [
        {"input_ids": [1]},
        second | {"x" * 100_000: 1} | dict.fromkeys(map(str, range(999)), 1),
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = "".join(command("profile", tmp_path / "a.jsonl")[1:])
    assert ("xxx..." in said, len(said) < 5000) == (True, True)


@pytest.mark.parametrize(
    "title", ["INTEL(R) XEON(R) PLATINUM 8581C CPU @ 2.10GHz " * 2, "a/" * 999]
)
def test_a_long_title_stays_inside_its_plot(title):
    figure = Figure(figsize=(8, 4), layout="constrained")
    (axes := figure.subplots(1, 2)[1]).set_title(title)
    files.image_of(figure)
    box = axes.title.get_window_extent()
    assert 0 < box.x0 < box.x1 < figure.bbox.x1
    assert axes.get_title().startswith(title[:20])


def test_cells_are_kept_as_they_are(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'text\r\n"a\r\nb"\r\nText\r\n42\r\n"[1, 2]"\r\n')
    assert texts(tmp_path / "a.csv") == ["a\r\nb", "Text", "42", "[1, 2]"]
    (tmp_path / "a.csv").write_bytes(b"text\na\ntext\n")
    lengths, about = counted(tmp_path / "a.csv")
    assert (lengths, "line 3: this row is counted" in about["warnings"][0]) == ([2, 5], True)


@pytest.mark.parametrize("between", [", ", " "])
def test_a_long_list_in_a_cell_takes_the_memory_that_json_does(tmp_path, between):
    def peak(name, text):
        (tmp_path / name).write_text(text)
        tracemalloc.start()
        try:
            assert counted(tmp_path / name, columns=["ids"])[0] == [100_000]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    ids = list(map(str, range(100_000)))
    assert peak("a.csv", f'ids\n"[{between.join(ids)}]"') < 4 * peak(
        "a.json", f'{{"ids": [{", ".join(ids)}]}}'
    )
