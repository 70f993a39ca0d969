import re
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def test_the_example_certifies_digits():
    names = {}
    exec(re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1], names)
    result = names["certificates"]
    assert (result.radius[result.prediction == names["y"]] > 0.25).sum() >= 3
