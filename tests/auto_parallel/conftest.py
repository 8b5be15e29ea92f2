from ampcheck.cases import matrix
from ampcheck.plugin.ordering import case_of


def pytest_itemcollected(item):
    """`-k schedule` selects the cases of that topic, whichever file lists them."""
    if case := case_of(item):
        topic = matrix.topic(case)
        item.extra_keyword_matches.add("pipeline_schedule" if topic == "schedule" else topic)
