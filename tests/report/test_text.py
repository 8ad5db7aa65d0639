from packlight.report.text import table


def test_text_is_left_aligned_and_numbers_right_aligned():
    assert table(["task", "top-1", "n"], [["birds", 0.5, 12345], ["b", None, 7]]).splitlines() == [
        "task   top-1       n",
        "birds  50.0%  12,345",
        "b          -       7",
    ]


def test_names_that_look_like_numbers_stay_text():
    assert table(["1.10"], [["007"], ["1e3"]]).splitlines() == ["1.10", "007", "1e3"]


def test_control_characters_are_spelled_out_in_the_header_too():
    assert table(["a\nb"], [["\x1b[0m"]]).splitlines() == [r"a\nb", r"\x1b[0m"]
