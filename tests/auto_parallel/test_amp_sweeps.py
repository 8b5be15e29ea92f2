"""The promises of the other files hold in combinations that nobody thought of."""

import pytest


@pytest.mark.amp(topic="unlisted")
def test_each_option_works_with_each_precision_and_layout(amp_case, amp_check):
    """A program chooses these cases, and `ampcheck list` prints them with the rest.

    The pr tier has just enough for every model and feature to meet every precision and kind of
    layout. The full tier also tries each one alone, so that a failure names its cause.
    """
    amp_check(amp_case)
