"""`read_dataset` on each file format, and on structured values."""

import datetime
import gzip
import json
import os
import threading
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from exporters.data import data_file, labels
from exporters.data.dataset import DatasetItem
from exporters.data.reader import read_dataset
from exporters.pipeline.request import Request
from exporters.spec import DataError

TEXTS = ["a fine,  warm\tfilm", "def f():\n    return 1", "très\xa0long 模型"]
FRAME = pd.DataFrame({"text": TEXTS, "label": [1, 0, 1]}, index=[10, 2, 7])
SENTENCES = [(["Ana", "left", "#", "Oslo"], ["B-PER", "O", "O", "B-LOC"]), (["#", '"', "1,5"], ["O", "O", "O"])]
CHAT = [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "Hi"}]


def read_content(directory, filename, content, *column_options):
    path = directory / filename
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset(path, 1000, *column_options)


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_conll(line_format):
    return "\n".join(
        "".join(line_format.format(word=word, tag=tag, id=id) for id, (word, tag) in enumerate(zip(*sentence), 1))
        for sentence in SENTENCES
    )


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


FRAME_WRITERS = {
    "rows.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "rows.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "json_lines.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "rows.parquet": FRAME.to_parquet,
    "parquet_without_suffix": FRAME.to_parquet,
    "rows.xlsx": FRAME.to_excel,
    "offset.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=7, startcol=2),
    "default.json": FRAME.to_json,
    "indented.json": lambda path: FRAME.to_json(path, indent=2),
    "string_index.json": lambda path: FRAME.rename(index="id{}".format).to_json(path, orient="index"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "rows": FRAME.to_dict("records")})),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("records", "index", "split", "table")
    },
}


@pytest.mark.parametrize("filename", FRAME_WRITERS)
def test_read_dataset_returns_frame_rows_with_inner_whitespace_for_every_format(tmp_path, filename):
    FRAME_WRITERS[filename](tmp_path / filename)
    actual = read_dataset(tmp_path / filename, 1000)
    assert [(*item.sources, int(item.label)) for item in actual.items] == list(FRAME.itertuples(index=False))
    assert actual.fingerprint == read_content(tmp_path, "expected.csv", FRAME.to_csv(index=False)).fingerprint


def test_read_dataset_reads_json_without_column_names(tmp_path):
    expected = [(text,) for text in TEXTS]
    for content in (FRAME["text"].to_json(), json.dumps(TEXTS), FRAME[["text"]].to_json(orient="values")):
        assert [item.sources for item in read_content(tmp_path, "rows.json", content).items] == expected


def test_read_dataset_keeps_fingerprint_of_earlier_releases(tmp_path):
    assert read_content(tmp_path, "rows.csv", "text,label\na fine film,Yes\ndull,no\n").fingerprint == "c1c07176da48"


WORD_FILES = {
    "rows.jsonl": format_json_lines(
        *({"id": 0, "tokens": words, "pos_tags": [0] * len(words), "ner_tags": tags} for words, tags in SENTENCES)
    ),
    "columns.json": pd.DataFrame(SENTENCES, columns=["words", "labels"]).to_json(),
    "rows.parquet": pd.DataFrame(SENTENCES, columns=["tokens", "tags"]).to_parquet(),
    "lists.csv": pd.DataFrame(SENTENCES, columns=["tokens", "ner_tags"]).to_csv(),
    "joined.csv": pd.DataFrame(SENTENCES, columns=["tokens", "tags"]).map(" ".join).to_csv(),
    "rows.conll": format_conll("{word} {tag}\n"),
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + format_conll("{word} NNP B-NP {tag}\r\n"),
    "rows.tsv": format_conll("{word}\t{tag}\n"),
    "indexed.iob2": "# sent_id = 1\n" + format_conll("{id}\t{word}\t{tag}\t-\n"),
    "rows.conllu": "# a comment line\n1-2\tAnaleft"
    + "\t_" * 8
    + "\n"
    + format_conll("{id}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n"),
}


@pytest.mark.parametrize("filename", WORD_FILES)
def test_read_dataset_returns_one_item_per_sentence_of_tagged_words(tmp_path, filename):
    actual = read_content(tmp_path, filename, WORD_FILES[filename])
    assert [(list(item.words), list(item.label)) for item in actual.items] == SENTENCES
    assert actual.items[0].to_request() == Request(words=tuple(SENTENCES[0][0]))


@pytest.mark.parametrize("filename", ["row.jsonl", "row.json"])
def test_read_dataset_reads_single_line_of_words_with_integer_tags(tmp_path, filename):
    actual = read_content(tmp_path, filename, '{"tokens": ["Ana", "left"], "ner_tags": [3, 0]}')
    assert actual.items == (DatasetItem(1, (), ("3", "0"), words=("Ana", "left")),)


def test_read_dataset_selects_conll_column_by_number(tmp_path):
    actual = read_content(tmp_path, "rows.conll", format_conll("{word} NNP {tag}\n"), [], "2")
    assert actual.items[0].label == ("NNP",) * 4
    assert actual.column_summary == "text: column 1; label: column 2; unused: column 3"


def test_get_word_tags_maps_integers_through_class_names_of_parquet_file(tmp_path):
    features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER", "B-LOC"]}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"tokens": [["Ana", "left"]], "ner_tags": [[1, 0]]}, metadata=metadata)
    pq.write_table(table, tmp_path / "rows.parquet")
    dataset = read_dataset(tmp_path / "rows.parquet", 10)
    assert labels.get_word_tags(dataset, ["O", "B-LOC", "B-PER"]) == [["B-PER", "O"]]
    assert labels.get_word_tags(dataset, ["LABEL_0", "LABEL_1", "LABEL_2"]) == [["LABEL_1", "LABEL_0"]]


CHAT_FILES = {
    "rows.jsonl": format_json_lines({"prompt": "Hi", "messages": CHAT}),
    "rows.csv": pd.DataFrame({"messages": [CHAT]}).to_csv(),
    "rows.parquet": pd.DataFrame({"messages": [[CHAT[0] | {"name": None}, CHAT[1]]]}).to_parquet(),
    "parts.json": json.dumps({"messages": [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "system", "value": " Be brief.\n"}, {"from": "human", "value": "Hi"}]}]
    ),
}


@pytest.mark.parametrize("filename", CHAT_FILES)
def test_read_dataset_returns_chat_messages_verbatim(tmp_path, filename):
    [item] = read_content(tmp_path, filename, CHAT_FILES[filename]).items
    assert item.to_request() == Request(messages=tuple(CHAT))


def test_read_dataset_returns_one_item_per_squad_question(tmp_path):
    expected = [(f"Q{index}?", f"C{index // 2}", ("a", "b")[: index % 3]) for index in range(6)]
    questions = [
        {"id": question, "question": question, "answers": [{"text": text, "answer_start": 0} for text in answers]}
        for question, _, answers in expected
    ]
    paragraphs = [{"context": f"C{index}", "qas": questions[2 * index : 2 * index + 2]} for index in range(3)]
    document = {"version": "v2.0", "data": [{"title": "An article's title", "paragraphs": paragraphs}]}
    frame = pd.DataFrame(expected, columns=["question", "context", "answers"])
    frame["answers"] = [{"text": list(texts), "answer_start": [0] * len(texts)} for texts in frame["answers"]]
    for filename, content in {
        "nested.json": json.dumps(document),
        "indented.json": json.dumps(document, indent=1),
        "paragraphs.jsonl": format_json_lines(*paragraphs),
        "flat.jsonl": frame.to_json(orient="records", lines=True),
        "flat.parquet": frame.to_parquet(),
        "flat.csv": frame.to_csv(),
    }.items():
        actual = read_content(tmp_path, filename, content)
        assert [(*item.sources, item.label) for item in actual.items] == expected, filename
        assert actual.has_labels


def test_read_dataset_reads_multi_label_lists_including_empty_ones(tmp_path):
    content = format_json_lines({"text": "a", "labels": []}, {"text": "b", "labels": ["joy", 2]})
    assert [item.label for item in read_content(tmp_path, "rows.jsonl", content).items] == [(), ("joy", "2")]


def test_fingerprint_differs_when_words_tags_or_messages_differ(tmp_path):
    records = [
        {"tokens": ["a", "b"], "tags": [0, 1]},
        {"tokens": ["a", "b"], "tags": [1, 0]},
        {"tokens": ["a", "c"], "tags": [0, 1]},
        {"tokens": ["a", "b"]},
        {"text1": "a", "text2": "b"},
        {"messages": CHAT},
        {"messages": CHAT[1:]},
    ]
    fingerprints = {read_content(tmp_path, "row.jsonl", json.dumps(record)).fingerprint for record in records}
    assert len(fingerprints) == len(records)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("d.jsonl", '{"text": "a"}\n{"text": {"en": "secret"}}', "line 2: column text has an object"),
        ("d.jsonl", '{"text": "a"}\n{"text": ["secret"]}', "line 1 has a text, and line 2 has a list of words"),
        ("d.jsonl", '{"text": ["a secret", "another one"]}', "column text has a list of texts"),
        ("d.jsonl", '{"tokens": [101, 102]}', "not all strings"),
        ("d.jsonl", '{"query": "a", "passage": ["secret"]}', "column passage has a list"),
        ("d.jsonl", '{"tokens": ["secret"], "tags": [1, 2]}', "column tags has 2 tags for 1 words"),
        ("d.jsonl", '{"text": "a", "label": {"secret": 1}}', "column label has an object"),
        ("d.jsonl", '{"text": "a", "label": [[0, 6, "secret"]]}', "structured element"),
        ("d.jsonl", '{"text": "a", "spans": [[0, 6, "secret"]]}', "spans may be the label"),
        ("d.jsonl", '{"messages": [{"role": "user"}]}', "element 1 is not a chat message"),
        ("d.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not a chat message"),
        ("d.jsonl", '{"text": "a", "Text": "secret"}', "could each be the text"),
        ("d.jsonl", '{"text": "a"}\n' * 300 + '{"text": "b", "label": 1}', "line 1 has no label, and line 301"),
        ("d.json", '[{"text": "a"},\n{"text": secret}]', "line 2: expected one JSON document"),
        ("d.json", '{"text": ["a", "b"], "label": [1]}', "differ in length"),
        ("d.json", "3", "expected an array"),
        ("d.csv", "tokens\n['a' 'secret']\n", "line 2: column tokens has a list .* not valid JSON"),
        ("d.txt", "Ana B-PER\n" * 9 + "secret\n", "line 10: 1 values for 2 columns"),
        ("d.parquet", pd.DataFrame({"text": [b"secret"]}).to_parquet(), "row 1: column text has binary data"),
        ("d.parquet", b"PAR1 secret", "not a readable Parquet file"),
        ("d.csv.gz", gzip.compress(b"text\nsecret\n")[:-6], "truncated or corrupt gzip"),
        ("d.pkl", b"secret", "not supported"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_read_dataset_rejects_malformed_value_without_quoting_it(tmp_path, filename, content, message):
    with pytest.raises(DataError, match=message) as error:
        read_content(tmp_path, filename, content)
    assert "secret" not in str(error.value)


def test_read_dataset_selects_sheet_and_expands_merged_cells(tmp_path):
    path, date = tmp_path / "rows.xlsx", datetime.date(2024, 1, 2)
    rows = [("query", "passage", "score"), ("q", 1984, 2), (None, date, 0.5)]
    workbook = write_workbook(path, notes=[("author", "version"), ("A", 1)], rows=rows, old=rows)
    with pytest.raises(DataError, match="the sheets rows, old each have a table"):
        read_dataset(path, 10)
    workbook["old"].sheet_state = "hidden"
    workbook["rows"].merge_cells("A2:A3")
    workbook.save(path)
    expected = (DatasetItem(1, ("q", "1984"), "2"), DatasetItem(2, ("q", "2024-01-02"), "0.5"))
    assert read_dataset(path, 10).items == expected


def test_read_dataset_rejects_spreadsheet_error_value(tmp_path):
    write_workbook(tmp_path / "rows.xlsx", rows=[("text",), ("a",), ("#NAME?",)])
    with pytest.raises(DataError, match="row 3: column text has an error value"):
        read_dataset(tmp_path / "rows.xlsx", 10)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("encode_frame", [pd.DataFrame.to_csv, pd.DataFrame.to_json, pd.DataFrame.to_parquet])
def test_read_dataset_returns_all_rows_of_pipe_on_every_call(tmp_path, encode_frame):
    frame = pd.DataFrame({"text": [f"row {index}" for index in range(8000)]})
    content, path = encode_frame(frame), tmp_path / "pipe"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[content.encode() if isinstance(content, str) else content])
    writer.daemon = True
    writer.start()
    actual = read_dataset(path, 100_000)
    writer.join()
    assert [item.sources[0] for item in actual.items] == list(frame["text"])
    assert read_dataset(path, 100_000) == actual
    path.unlink()  # The next test's pipe may reuse the inode.


@pytest.mark.skipif(not Path("/dev/zero").exists(), reason="needs /dev/zero")
def test_read_dataset_rejects_device_without_reading_it():
    with pytest.raises(DataError, match="not a regular file or a pipe"):
        read_dataset(Path("/dev/zero"), 10)


def test_read_dataset_applies_size_limit_to_decompressed_content(tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "MAX_FILE_BYTES", 1000)
    with pytest.raises(DataError, match="larger than"):
        read_content(tmp_path, "rows.txt.gz", gzip.compress(b"a\n" * 1000))


@pytest.mark.parametrize("name", ["Total", "Grand Total", "SUM:"])
def test_last_row_of_totals_raises_with_its_line(tmp_path, name):
    path = tmp_path / "rows.csv"
    path.write_text(f"text,score\na fine film,1.5\na dull film,2\n{name},3.5\n\n")
    with pytest.raises(DataError, match="line 4 looks like a row of totals"):
        read_dataset(path, 100)
    path.write_text(f"text,score\n{name},3.5\na fine film,1.5\n")
    assert [item.sources[0] for item in read_dataset(path, 100).items] == [name, "a fine film"]
