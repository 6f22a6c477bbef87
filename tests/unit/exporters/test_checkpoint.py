"""Resolution of a model name to a checkpoint directory."""

import pytest

from exporters.models import checkpoint
from exporters.spec import ModelError


@pytest.mark.parametrize(
    ("model_name", "message"), [("./absent", "no directory"), ("empty", "config.json"), ("a b", "neither")]
)
def test_resolve_model_raises_when_model_does_not_exist(tmp_path, monkeypatch, model_name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ModelError, match=message):
        checkpoint.resolve_model(model_name, checkpoint.HubOptions(), True, tmp_path)
