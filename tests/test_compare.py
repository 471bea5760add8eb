"""`varattn compare`, and its reading of data."""

import json
import re

import pytest
import tokenizers
import transformers

from tests.models import tiny
from varattn.cli import main
from varattn.cli.data import read_texts

ROWS = [{"prompt": "a b " * n, "completion": "c\u2028é"} for n in (1, 9, 3, 40, 2)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(LINES), encoding="utf-8")
    return path


def compare(capsys, *arguments):
    code = main(["compare", *map(str, arguments)])
    return code, *capsys.readouterr()


def loss_gap(out):
    return float(re.search(r"at any step is (\S+)\.", out)[1])


def test_the_demo(capsys):
    code, out, _ = compare(capsys, "--examples", 12, "--max-length", 200)
    assert code == 0
    assert len(re.findall(r"^\d+ +\d\.\d{4} #+ +\d\.\d{4} #+$", out, re.M)) == 3
    assert loss_gap(out) < 1e-4


def test_a_model_folder_and_a_data_file(capsys, data, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "$": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$").save_pretrained(
        tmp_path
    )
    tiny("llama").save_pretrained(tmp_path)
    how = ("--examples", 4, "--batch-size", 2, "--max-length", 30, "--learning-rate", 1e-4)
    code, out, _ = compare(capsys, "--model", tmp_path, "--data", data, *how)
    assert code == 0
    assert "4 of 5 examples, 62 tokens; 1 cut to 30" in out  # lengths 4, 20, 8 and 30
    assert re.search(r"padded, sdpa +100 .*\npacked, varattn +62 ", out)
    assert loss_gap(out) < 1e-4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_ordinary_variations_read_alike(data, encoding, newline):
    data.write_bytes(newline.join([*LINES, ""]).encode(encoding))
    assert read_texts(data) == [row["prompt"] + row["completion"] for row in ROWS]


@pytest.mark.parametrize(
    ("second_line", "words"),
    [
        (b'{"prompt": "a"', "line 2: not JSON"),
        (b"[1]", "line 2: found a list"),
        (b'{"prompt": "a"}', 'line 2: no "completion"'),
        (b'{"prompt": null, "completion": "a"}', 'line 2: "prompt" is null'),
        (
            b'{"prompt": "", "completion": ""}',
            "line 2: the prompt and the completion are both empty",
        ),
        (b'{"prompt": "\\ud83d", "completion": "a"}', "line 2: the text holds half"),
        (b'{"prompt": "\xe9", "completion": "a"}', "line 2: not valid UTF-8"),
    ],
)
def test_a_bad_row_gets_one_line(capsys, data, second_line, words):
    data.write_bytes(LINES[0].encode() + b"\n" + second_line)
    code, _, err = compare(capsys, "--data", data)
    assert (code, err.count("\n")) == (2, 1)
    assert f"{data}, {words}" in err


def test_other_mistakes(capsys, tmp_path):
    (tmp_path / "empty").touch()
    assert "No such file" in compare(capsys, "--data", tmp_path / "none")[2]
    assert "has no examples" in compare(capsys, "--data", tmp_path / "empty")[2]
    assert "cannot use the model" in compare(capsys, "--model", tmp_path)[2]
    transformers.BloomConfig().save_pretrained(tmp_path)
    assert "bloom is not known" in compare(capsys, "--model", tmp_path)[2]
    with pytest.raises(SystemExit):
        compare(capsys, "--batch-size", 0)
    assert "--batch-size: '0' is not a whole number" in capsys.readouterr().err
