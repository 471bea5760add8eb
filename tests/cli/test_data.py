"""Data as people have it reads as the clean file does, or gets one line that says why not."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pytest
import transformers

from tests.models import save_with_tokenizer
from varattn.cli.console import UsageError
from varattn.cli.data import Data, json_rows, table_rows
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
    "clean.csv": as_table(","),
    "semicolons.csv": as_table(";"),
    "hint.csv": "sep=;\n" + as_table(";"),
    "title.csv": "My export,\n\n" + as_table(",", (" PROMPT", "Completion ")) + ",\n\n",
    "clean.tsv": as_table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_ordinary_variations_read_alike(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for newline in ("\n", "\r\n"):
            (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
            assert texts(tmp_path / name) == TEXTS
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert texts(tmp_path / f"{name}.gz") == TEXTS


def test_what_is_skipped_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text(FILES["title.csv"] + as_table(","))
    data = Data(str(tmp_path / "a.csv"))
    assert len(list(data.token_ids(ByteTokenizer()))) == 6
    assert data.skipped == {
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


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", FIRST + b'{"prompt": "a"\n' + FIRST, "line 2: not JSON"),
        ("a.jsonl", FIRST + b"[1]", "line 2: found a list"),
        ("a.jsonl", FIRST + b'{"prompt": "a"}', 'line 2: no "completion"'),
        ("a.jsonl", FIRST + b'{"prompt": null, "completion": "a"}', 'line 2: "prompt" is null'),
        ("a.jsonl", FIRST + b'{"prompt": "", "completion": ""}', "line 2: there is no text"),
        ("a.jsonl", FIRST + FIRST.replace(b'"a"', b'"\\ud83d"'), "line 2: the text holds half"),
        ("a.jsonl", FIRST + FIRST.replace(b'"a"', b'"\xe9"'), "line 2: not valid UTF-8"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', 'line 1: there are two columns named "text"'),
        ("a.jsonl", b'{"text": "a", "text": "b"}', 'line 1: there are two columns named "text"'),
        ("a.jsonl", b'{"question": "a"}', "line 1: none of the columns ['question']"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "it must hold whole numbers"),
        ("a.jsonl", b'{"text": ' + b"[" * 9999, "line 1: not"),
        ("a.jsonl", b" \n", "has no examples"),
        ("a.json", b"[" + FIRST + b",", "cut short"),
        ("a.json", b"[" + FIRST + FIRST + b"]", "line 2: a comma is missing after row 1"),
        ("a.csv", HEADER + b'"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells and the header 2"),
        ("a.csv", HEADER + b'a,b\n"c,d\n', "line 3: the quotes are broken"),
        ("a.csv", HEADER + b"\xe9,b\n", "line 2: not valid UTF-8"),
        ("a.csv", b"question;answer\na;b\n", "line 1: none of the columns ['question', 'answer']"),
        ("a.csv", b"body,kind\na,text\nb,code\n", "line 1: none of the columns ['body', 'kind']"),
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
    for module in (json_rows, table_rows):
        monkeypatch.setattr(module, "MOST_CHARACTERS", 1000)
    (tmp_path / name).write_text(start + piece * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"line [12]: the row has over"):
            texts(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["clean.jsonl", "array.json"])
def test_rows_across_the_edges_of_the_buffer(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_rows, "MOST_CHARACTERS", 100)
    (tmp_path / name).write_text(LINES * 40 if name == "clean.jsonl" else json.dumps(ROWS * 40))
    assert texts(tmp_path / name) == TEXTS * 40
