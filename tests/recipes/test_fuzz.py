"""Any input to our own parsers gives a result or a `UserError`."""

import pytest

from running import ROOT, finish, start


@pytest.mark.full
@pytest.mark.parametrize("parser", ["tables", "chats", "shards", "arguments"])
def test_parser_survives_two_minutes_of_damaged_input(parser):
    finish(start(ROOT / "tests/support/fuzz.py", parser, 120))
