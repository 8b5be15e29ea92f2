from ampcheck.cases import matrix
from ampcheck.plugin.ordering import case_of


def pytest_configure(config):
    """Make xdist hand out the tests one by one, since they are ordered and their costs differ."""
    config.option.maxschedchunk = getattr(config.option, "maxschedchunk", None) or 1


def pytest_itemcollected(item):
    """Let `-k` select the cases of a topic by its name, whichever file has them."""
    if case := case_of(item):
        item.extra_keyword_matches.add(matrix.topic(case))
