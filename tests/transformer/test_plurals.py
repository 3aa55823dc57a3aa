import pytest

from train.data.tally import tally
from transformer.plurals import counted


@pytest.mark.parametrize(
    ("plural", "singular"),
    [
        ("{} records have no text, and keep their rows", "1 record has no text, and keeps its row"),
        ("{} records have no score, and are skipped", "1 record has no score, and is skipped"),
        ("{} assistant turns are empty, and teach nothing", "1 assistant turn is empty, and teaches nothing"),
        ("Skipped {} rows that repeat the header", "Skipped 1 row that repeats the header"),
        ("{} replies did not end by themselves", "1 reply did not end by itself"),
        ("{} texts were cut to fit 24 tokens", "1 text was cut to fit 24 tokens"),
    ],
)
def test_one_is_singular_and_any_other_count_is_plural(plural, singular):
    assert counted(1, plural) == singular
    assert [counted(count, plural) for count in (0, 1001)] == [plural.format("0"), plural.format("1,001")]


def test_a_tally_of_one_is_singular():
    with pytest.warns(UserWarning, match="^Skipped 1 record with no text"), tally() as note:
        note("Skipped {} records with no text", "line 3")
