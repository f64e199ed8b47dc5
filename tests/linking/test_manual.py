import re
from pathlib import Path

from tfusion_plugin.linking.metrics import compute_idf1

PAGE = (Path(__file__).parents[2] / "docs/linking.md").read_text()


def test_linking_page_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(example, names)
    assert names["identities"].names.to_dict() == {0: "courier"}
    assert compute_idf1(names["sightings"].person, names["corrected"].identity) > 0.6
