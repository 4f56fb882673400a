"""Train a model: `python train.py --help`. Installed, the same program is called `stagewise`."""

import sys

try:
    from stagewise.cli import main
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing}. Run `make setup`, then `source .venv/bin/activate`.")

if __name__ == "__main__":
    main()
