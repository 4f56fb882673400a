"""The options that an error offers."""

import pytest

import stagewise
from stagewise import StagewiseError


def test_the_option_that_from_run_adds_is_not_offered(reference):
    with pytest.raises(StagewiseError, match=r"Choose from: .*f1") as refusal:
        stagewise.compose([f"from_run={reference()}", "metrics=bleu"])
    assert "from_run" not in str(refusal.value)
