"""What counts as the user's data when a value is to leave worker 0, beside its tensors."""

import torch

from stagewise.model.cost_counter import CostCounter
from stagewise.model.outline import outline_of, stand_in

HIDDEN = torch.ones(2, 3)
SAMPLE = {"x": HIDDEN, "ids": [[987654, 2], [3]], "names": ("Ada", "Bo"), "dose": 0.625}


def test_an_outline_keeps_no_string_and_no_number():
    for outline in (outline_of(SAMPLE), CostCounter(SAMPLE).describe(SAMPLE).outline):
        assert not any(word in repr(outline) for word in ("987654", "Ada", "625"))
        assert stand_in(outline)["ids"] == [[1, 1], [1]]


def test_lists_and_strings_from_the_input_are_raw():
    describe = CostCounter(SAMPLE).describe
    assert describe((HIDDEN, SAMPLE["ids"][0])).raw and describe({"who": "Ada", "h": HIDDEN}).raw
    assert not describe({"h": HIDDEN, "shape": HIDDEN.shape, "heads": 2, "mode": "fast"}).raw
