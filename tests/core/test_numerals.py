import pytest

from sunfed import numerals


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma", "is_plain"),
    [
        ("12", 12, 12, True),
        ("\N{MINUS SIGN}.5E1", -5, None, True),
        ("0,125", None, 0.125, True),
        ("1,234", 1234, 1.234, True),
        ("1.234,5", None, 1234.5, False),
        ("1,234,567", 1234567, None, False),
        ("1'234.5", 1234.5, None, False),
        ("1\N{NO-BREAK SPACE}234,5", None, 1234.5, False),
        ("01.06.2024", None, None, False),
        ("nan", None, None, False),
        ("", None, None, False),
    ],
)
def test_a_text_with_either_decimal_mark(text, with_point, with_comma, is_plain):
    assert [numerals.parse(text, mark, thousands=True) for mark in ".,"] == [with_point, with_comma]
    assert bool(numerals.possible_marks(text)) == is_plain
