"""The product must behave the same on the fake CUDA and TensorRT libraries as on the real ones."""

import re

from tests.support.paths import ROOT

# Matches the package names, environment variables and GPU names. "fake" alone also occurs in torch's API.
FAKE_LIBRARY_PATTERN = re.compile(r"fake[_ ]?(cuda|tensorrt|gpu|h[12]00)|injected fault", re.IGNORECASE)


def test_product_code_does_not_reference_fake_libraries():
    paths = [path for package in ("benchmark", "exporters") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in paths if FAKE_LIBRARY_PATTERN.search(path.read_text())] == []
