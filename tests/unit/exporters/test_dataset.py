"""`read_dataset` on tables, text files and directories of media files."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.data import data_file, reader
from exporters.data.dataset import DatasetItem
from exporters.spec import DataError
from tests.support.datasets import write_images, write_sounds, write_table

ROWS = [("a fine, warm film", "1"), ('he said "no"; then\nleft', "0"), ("très long | 模型 indeed", "1"), ("dull", "0")]
HEADER = ("text", "label")
TABLE = [HEADER, *ROWS]


def format_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def load_content(directory, filename, content, *column_options, max_rows=1000):
    """Write content (str or bytes) to directory / filename and read it as a dataset."""
    path = directory / filename
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return reader.read_dataset(path, max_rows, *column_options)


FORMAT_VARIANTS = {
    "semicolons.csv": format_csv(TABLE, delimiter=";"),
    "tabs.tsv": format_csv(TABLE, delimiter="\t"),
    "tabs.txt": format_csv(TABLE, delimiter="\t"),
    "pipes.csv": format_csv(TABLE, delimiter="|"),
    "bom.csv": "\ufeff" + format_csv(TABLE),
    "windows.csv": format_csv(TABLE).replace("\n", "\r\n"),
    "quoted.CSV": format_csv(TABLE, quoting=csv.QUOTE_ALL),
    "case.csv": format_csv([(" Text ", "LABEL"), *ROWS]),
    "title.csv": "Reviews, as of May\n\n" + format_csv(TABLE),
    "padded title.csv": "Reviews,\n,\n" + format_csv(TABLE),
    "excel.csv": "sep=;\n" + format_csv(TABLE, delimiter=";"),
    "empty rows.csv": format_csv([HEADER, (), ROWS[0], ("", ""), *ROWS[1:], ("", "")]),
    "empty columns.csv": format_csv([(*row, "", "") for row in TABLE]),
    "index.csv": format_csv([(index or "", *row) for index, row in enumerate(TABLE)]),
    "reordered.csv": format_csv([row[::-1] for row in TABLE]),
    "repeated header.csv": format_csv([*TABLE[:3], HEADER, *ROWS[2:]]),
    "no header.tsv": format_csv(ROWS, delimiter="\t"),
    "other names.csv": format_csv([("opinion", "Class"), *ROWS]),
    "lines.jsonl": "".join(json.dumps({"Text": text, "label": int(label)}) + "\n\n" for text, label in ROWS),
}


@pytest.mark.parametrize("filename", FORMAT_VARIANTS)
def test_read_dataset_returns_same_items_for_every_format_variant(tmp_path, filename):
    actual = load_content(tmp_path, filename, FORMAT_VARIANTS[filename])
    expected_items = [(row_number, *values) for row_number, values in enumerate(ROWS, 1)]
    assert [(item.row, *item.sources, item.label) for item in actual.items] == expected_items
    assert actual.fingerprint == load_content(tmp_path, "canonical.csv", format_csv(TABLE)).fingerprint


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab ,;|"\n', min_size=1, max_size=12).map(str.strip).filter(bool), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_read_dataset_round_trips_any_text_with_any_separator(tmp_path_factory, texts, separator):
    content = format_csv([HEADER, *((text, "1") for text in texts)], delimiter=separator)
    actual = load_content(tmp_path_factory.getbasetemp(), "any.csv", content)
    assert [item.sources[0] for item in actual.items] == texts


@pytest.mark.parametrize(
    ("filename", "content", "expected_texts"),
    [
        ("glue.tsv", 'sentence\tlabel\n"an open quote\t1\nand its end"\t0\n', ['"an open quote', 'and its end"']),
        ("glue.tsv", 'sentence\tlabel\n"yes" he said\t1\n', ['"yes" he said']),
        ("one.csv", "text\nred, green\nblue, black\n", ["red, green", "blue, black"]),
        ("one.csv", 'Text\n"red, green"\nblue\n', ["red, green", "blue"]),
        ("plain.txt", 'text\n\n"red", green\nblue; black\n', ["text", '"red", green', "blue; black"]),
        ("plain.txt", "see me.jpg\nthen us.png\n", ["see me.jpg", "then us.png"]),
    ],
)
def test_read_dataset_preserves_quotes_and_separators_inside_text(tmp_path, filename, content, expected_texts):
    assert [item.sources[0] for item in load_content(tmp_path, filename, content).items] == expected_texts


def test_read_dataset_detects_text_pairs_and_selects_requested_columns(tmp_path):
    content = "idx,Sentence 2,sentence_1,score\n0,two,one,2.5\n"
    detected = load_content(tmp_path, "p.csv", content)
    assert detected.items == (DatasetItem(1, ("one", "two"), "2.5"),)
    selected_by_name = load_content(tmp_path, "p.csv", content, ["sentence2"], "none")
    assert selected_by_name.items == (DatasetItem(1, ("two",)),)
    selected_by_index = load_content(tmp_path, "p.tsv", "3\tone two three\t1\n", ["2"], "3")
    assert selected_by_index.items == (DatasetItem(1, ("one two three",), "1"),)


@pytest.mark.parametrize(
    ("header", "expected_summary"),
    [
        ("query,product_title,relevance", "text: query, product_title; label: relevance"),
        ("text,hypothesis,label", "text: text, hypothesis; label: label"),
        ("question,context,answer", "text: question, context; label: answer"),
        ("id,text,gold", "text: text; label: gold; unused: id"),
    ],
)
def test_read_dataset_selects_and_reports_columns(tmp_path, header, expected_summary):
    assert load_content(tmp_path, "d.csv", f"{header}\nshoes,Boots,1\n").column_summary == expected_summary


def test_read_dataset_finds_possible_label_in_file_sorted_by_class(tmp_path):
    content = format_csv([("text", "polarity"), *((f"row {index}", "ab"[index // 300]) for index in range(600))])
    with pytest.raises(DataError, match="polarity may be the label"):
        load_content(tmp_path, "d.csv", content)


def test_read_dataset_omits_and_reports_rows_with_empty_text(tmp_path):
    actual = load_content(tmp_path, "d.csv", "text1,text2,score\na,b,1\n,,2\nTotal,,3\n")
    assert actual.items == (DatasetItem(1, ("a", "b"), "1"),)
    assert actual.column_summary.endswith("rows omitted for an empty text: 2, first at line 3")


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("d.csv", "query,positive,negative\na,b,c\n", "query, positive, negative could each be the text"),
        ("d.csv", "text,reply\na,one two three\n", "text, reply could each be the text"),
        ("d.csv", "text,true_class\na,1\n", "true_class may be the label"),
        ("d.csv", "text,review\na,b\n", "text, review could each be the text"),
        ("d.csv", "id,count\n1,2\n", "none of id, count is the text"),
        ("d.csv", "text,label,score\na,1,2\n", "label or score may be the label"),
        ("d.csv", "text,polarity\na,x\nb,y\nc,x\nd,y\n", "polarity may be the label"),
        ("d.csv", "text,label\na,1\nb,\n", "line 3 has no label"),
        ("d.csv", "text,label\na,1\nb,1\nc, and d,0\n", "line 4: 3 values for 2 columns"),
        ("d.csv", 'text,label\na,1\n"b,0\nc,1\n', "line 3: a quotation mark"),
        ("d.csv", "text,label\n", "has no rows"),
        ("d.csv", "label\n1\n", "none of label is the text"),
        ("d.csv", "", "has no header"),
        ("d.csv", "text,label\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("d.csv", "text,label\na,1\n".encode("utf-16-le"), "not UTF-8"),
        ("d.jsonl", '{"text": "a"}\n[1]\n', "line 2"),
        ("d.xlsx", b"PK", "save it as CSV"),
        ("d.csv", "file,label\nmissing.png,1\n", "cannot read .*missing.png"),
    ],
)
def test_read_dataset_raises_when_file_is_ambiguous_or_malformed(tmp_path, filename, content, message):
    with pytest.raises(DataError, match=message):
        load_content(tmp_path, filename, content)


def test_read_dataset_rejects_oversized_file_before_reading(tmp_path):
    with (tmp_path / "large.csv").open("wb") as stream:
        stream.truncate(data_file.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="larger than 500 MB"):
        reader.read_dataset(tmp_path / "large.csv", 10)


def test_read_dataset_samples_deterministically_and_uniformly(tmp_path):
    content = "".join(f"row {row_number}\n" for row_number in range(1, 2001))
    first_sample, second_sample = (load_content(tmp_path, "rows.txt", content, max_rows=200) for _ in range(2))
    row_numbers = [item.row for item in first_sample.items]
    assert first_sample == second_sample
    assert len(row_numbers) == 200
    assert row_numbers == sorted(row_numbers)
    assert all(item.sources == (f"row {item.row}",) for item in first_sample.items)
    assert 80 < sum(row_number > 1000 for row_number in row_numbers) < 120


def test_read_dataset_reads_image_and_audio_directories(tmp_path):
    image_directory = tmp_path / "images"
    image_paths = write_images(image_directory, ["cat", "dog", "cat"])
    (image_directory / "cat/._0.jpg").write_text("a macOS AppleDouble file")
    (image_directory / "dog/cycle").symlink_to(image_directory)
    image_dataset = reader.read_dataset(image_directory, 10)
    assert image_dataset.modality == "vision"
    assert [item.label for item in image_dataset.items] == ["cat", "cat", "dog"]
    image_paths[0].write_bytes(image_paths[1].read_bytes())
    assert reader.read_dataset(image_directory, 10).fingerprint != image_dataset.fingerprint

    audio_directory = tmp_path / "audio"
    write_sounds(audio_directory, 2)
    write_table(audio_directory / "metadata.csv", file_name=["1.wav", "0.wav"], text=["be", "ay"])
    audio_dataset = reader.read_dataset(audio_directory, 10)
    assert audio_dataset.modality == "speech"
    assert audio_dataset.items[0] == DatasetItem(1, (str(audio_directory / "1.wav"),), "be")
