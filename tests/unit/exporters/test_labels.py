"""Conversion of dataset labels to class indices."""

import pytest

from exporters.data import labels
from exporters.data.dataset import Dataset, DatasetItem
from exporters.spec import ModelError


def convert_labels(row_labels, class_names):
    items = [DatasetItem(row_number, ("x",), label) for row_number, label in enumerate(row_labels, 1)]
    return labels.get_class_indices(Dataset.from_items("d", items), class_names)


@pytest.mark.parametrize("label_text", ["1 0", "Positive negative", "1.0 0,0", "TRUE false", "POSITIVE NEGATIVE"])
def test_get_class_indices_accepts_names_numbers_and_booleans(label_text):
    assert convert_labels(label_text.split(), ["NEGATIVE", "POSITIVE"]) == [1, 0]


def test_get_class_indices_prefers_names_and_rejects_unknown_or_ambiguous_labels():
    assert convert_labels(["1", "2"], ["1", "2", "3"]) == [0, 1]
    assert convert_labels(["Tinca_tinca", "cock"], ["tench, Tinca tinca", "cock"]) == [0, 1]
    for valid_label, invalid_label in (("1", "2"), ("1", "-1"), ("yes", "maybe")):
        with pytest.raises(ModelError, match=f"'{invalid_label}' in row 2"):
            convert_labels([valid_label, invalid_label], ["no", "yes"])
    with pytest.raises(ModelError, match="names the classes 0 and 1"):
        convert_labels(["crane"], ["crane", "crane"])
    with pytest.raises(ModelError, match="the label in row 1"):
        convert_labels(["a private text"], ["no", "yes"])


RATINGS = ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"]


def make_dataset(row_labels, words=()):
    items = [DatasetItem(row, () if words else ("x",), label, words) for row, label in enumerate(row_labels, 1)]
    return Dataset.from_items("d", items)


def test_get_class_indices_matches_ratings_only_when_numbering_is_unambiguous():
    assert convert_labels(["1", "5"], RATINGS) == [0, 4]
    assert convert_labels(["0", "4"], RATINGS) == [0, 4]
    assert convert_labels(["1", "2"], ["LABEL_0", "LABEL_1", "LABEL_2"]) == [1, 2]
    with pytest.raises(ModelError, match="or indices from 0: write them as class names"):
        convert_labels(["1", "2", "3", "4"], RATINGS)


def test_get_class_indices_distinguishes_names_that_differ_in_symbols():
    assert convert_labels(["C++", "c#", "C"], ["C", "C++", "C#"]) == [1, 2, 0]
    with pytest.raises(ModelError, match=r"'C\+\+' in row 1 of d is not one of"):
        convert_labels(["C++"], ["C", "Java"])


@pytest.mark.parametrize(
    "row_labels",
    [
        [("fear", "Joy"), ("anger",)],
        [("2", "0"), ("1",)],
        [("1", "0", "1"), ("0.0", "1.0", "0.0")],
        ["joy; fear", "anger"],
        ["0,2", "1"],
    ],
)
def test_get_class_sets_accepts_names_indices_and_multi_hot_lists(row_labels):
    assert labels.get_class_sets(make_dataset(row_labels), ["joy", "anger", "fear"]) == [[0, 2], [1]]


def test_get_class_sets_rejects_multi_hot_list_of_other_length():
    with pytest.raises(ModelError, match="row 1 of d repeats a class"):
        labels.get_class_sets(make_dataset([("0", "1", "0")]), ["a", "b", "c", "d"])


def test_get_word_tags_accepts_names_and_indices_and_rejects_other_labels():
    class_names, words = ["O", "B-PER"], ("Ana", "left")
    for tags in (("1", "0"), ("B-per", "O")):
        assert labels.get_word_tags(make_dataset([tags], words), class_names) == [["B-PER", "O"]]
    with pytest.raises(ModelError, match="'B-LOC' in row 1"):
        labels.get_word_tags(make_dataset([("B-LOC", "O")], words), class_names)
    with pytest.raises(ModelError, match="not a list with one tag per word"):
        labels.get_word_tags(make_dataset(["O"]), class_names)


def test_get_class_indices_rejects_list_of_several_classes():
    with pytest.raises(ModelError, match="row 2 of d is a list of 2 values"):
        convert_labels([("no",), ("no", "yes")], ["no", "yes"])
