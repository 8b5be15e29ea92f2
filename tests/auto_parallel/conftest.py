import re

from ampcheck.cases import matrix
from ampcheck.plugin.ordering import case_of

# In ampcheck 0.1.0 these tests of test_amp_training.py held all the cases.
FORMER_TESTS = {
    "plain": "test_each_layout_and_precision_matches_fp32",
    "features": "test_apis_and_training_options_change_nothing",
    "static": "test_a_static_graph_matches_fp32_and_its_dygraph_twin",
    "schedule": "test_a_pipeline_schedule_equals_one_big_batch",
    "resume": "test_a_resumed_run_equals_the_unbroken_one",
}


def pytest_configure(config):
    """xdist hands out the tests one by one, since they are ordered and their costs differ."""
    config.option.maxschedchunk = getattr(config.option, "maxschedchunk", None) or 1


def pytest_itemcollected(item):
    """`-k` selects the cases of a topic by its name or its former test's, whichever file has them.

    A single word of a former name does not count, or `-k fp32` would select half precision.
    """
    if case := case_of(item):
        topic = matrix.topic(case)
        former = f"test_amp_training.py {FORMER_TESTS[topic]}"
        phrases = re.findall(r"\w+_[\w.]+", item.config.getoption("keyword").lower())
        item.extra_keyword_matches |= {topic, *(phrase for phrase in phrases if phrase in former)}
