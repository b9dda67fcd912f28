"""A user's own CSV file in the UCI protocol."""

import numpy as np
import pytest

from experiments.base.errors import ExperimentError
from experiments.data import own_table

COLOURS, KINDS = ["red", "dark blue", "", "red"], ["cat", "dog"]
ROWS = [
    f"row{i},{'' if i == 5 else i % 2 * 3 + i / 64},{COLOURS[i % 7 % 4]},{KINDS[i % 2]}"
    for i in range(40)
]
CLEAN = "\n".join(["id,size,colour,kind", *ROWS, ""])
SAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "empty rows": lambda text: ",,,\n" + text.replace("\n", "\n,,,\n\n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "spaces": lambda text: text.replace(",", " , "),
    "capitals": lambda text: text.replace("kind", "Kind").replace("dog", "Dog", 3),
    "wide letters": lambda text: text.replace("dog", "ｄｏｇ", 3).replace("3.", "３."),
    "invisible marks": lambda text: text.replace("red", "red\0", 3).replace("dog", "\u200bdog", 3),
    "missing marks": lambda text: text.replace(",,", ",N/A,"),
}


@pytest.fixture
def read(tmp_path):
    def table(text, label="kind"):
        (path := tmp_path / f"{len([*tmp_path.iterdir()])}.csv").write_bytes(text.encode())
        return own_table.read(str(path), label)

    return table


def test_a_table_is_learned_and_its_reading_is_shown(run_of, tmp_path, capsys):
    own_table._say_once.cache_clear()
    (path := tmp_path / "größe.csv").write_text(CLEAN)
    run = run_of("uci", f"dataset={path}", "label=kind")
    assert run.rows()[-1]["test_accuracy"] >= 0.9
    assert [run.meta["notes"][key] for key in ("rows", "classes", "test_rows")] == [40, 2, 10]
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  kind: 2 classes (cat: 20, dog: 20)",
        "  id: left out, since it is text that differs in every row",
        "  size: numbers, 1 missing and filled with the median",
        "  colour: text, one-hot with 2 values and one for its 11 missing",
    ]


def test_nothing_is_fitted_on_the_test_rows(read):
    first_tested = int(own_table._for_test(np.arange(40) % 2).argmax())
    changed = CLEAN.replace(ROWS[first_tested], f"x,1e6,green,{ROWS[first_tested][-3:]}")
    assert read(changed).train.features.tolist() == read(CLEAN).train.features.tolist()
    assert read(changed).test.features[0, 0] > 1e5


@pytest.mark.parametrize("codes", [("1.1", "1.10"), (str(10**17), str(10**17 + 1))])
def test_classes_that_are_codes_stay_apart(read, codes):
    coded = CLEAN.replace("cat", codes[0]).replace("dog", codes[1])
    np.testing.assert_equal(read(coded), read(CLEAN))


def test_a_row_with_no_class_is_left_out_and_named(read, capsys):
    np.testing.assert_equal(read(CLEAN + "Total,61.2,,\n"), read(CLEAN))
    assert "Left out 1 with no class, the first in line 42." in capsys.readouterr().out


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_spreadsheets_file_gives_the_same_table(read, saved):
    np.testing.assert_equal(read(saved(CLEAN)), read(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My pets\n" + CLEAN, "line 1 must name the columns"),
        ("My pets,,,\n\n" + CLEAN, "line 1 must name the columns"),
        (CLEAN.replace("0.03125", "big"), "column 'size' has 'big' in line 4"),
        (CLEAN.replace("0.03125", '"0,5"'), "column 'size' has .* decimal comma"),
        (CLEAN.replace("0.03125", "0,5"), "line 4 has 5 cells"),
        (CLEAN.replace("0.03125,", ""), "line 4 has 3 cells"),
        (CLEAN.replace("0.03125", '"1'), "line 4 cannot be read"),
        (CLEAN + CLEAN, "line 42 repeats the header"),
        (CLEAN.replace("colour", "size"), "two columns 'size'"),
        (CLEAN.replace("kind", "sort"), "no column 'kind'. Its first line has 'id', "),
        (CLEAN.replace("dog", "cat"), "has 1 different values"),
        ("size;kind\n" + "1.234;a\n987;b\n" * 5, "'1.234' in line 2, whose '.' may mark"),
        ("size,kind\n" + "".join(f"-,a\n-,b\n{i},a\n" for i in range(9)), "'-' in line 2"),
        ("id,size,kind\n", "no rows under its header"),
        ("", "it is empty"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_an_unclear_file_is_refused_with_its_line_or_column(read, text, message):
    with pytest.raises(ExperimentError, match=message):
        read(text)
