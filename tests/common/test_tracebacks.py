"""What a user sees of an exception that arises in an installed package."""

import pytest

from support.runs import TRAIN, Command
from support.tiny_models import save_tiny_model


@pytest.mark.long
@pytest.mark.parametrize(
    "failure", ["RuntimeError('operator torchvision::nms does not exist')", "ImportError('undefined symbol: nms')"]
)
def test_a_torchvision_for_another_torch_is_named(tmp_path, transformers_imported, failure):
    folder, packages = save_tiny_model(tmp_path / "model", "llama"), tmp_path / "packages"
    for name in ("torchvision", "torchvision-0.28.0.dist-info"):
        (packages / name).mkdir(parents=True)
    (packages / "torchvision" / "__init__.py").write_text(f"raise {failure}")
    (packages / "torchvision-0.28.0.dist-info" / "METADATA").write_text("Name: torchvision\nVersion: 0.28.0\n")
    words = [*TRAIN, "action=generate", "model=huggingface", f"model.name={folder}", "generate.prompt=k"]
    said = Command(words, tmp_path, {"PYTHONPATH": str(packages)}).finish(status=None).err
    assert "torchvision is installed, but fails on being imported" in said
    assert failure.split("'")[1] in said
    assert "pip uninstall torchvision" in said
    assert 'File "' not in said
