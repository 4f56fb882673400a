"""A published language model with only its first blocks: real weights and a real tokenizer, but quick."""

import functools
import os
import tempfile

from support.needs import downloaded


@functools.cache
def shallow(name, blocks=3):
    """Return the folder of such a copy. It lies in the tests' cache, which is removed at their end."""
    import transformers

    folder = tempfile.mkdtemp(dir=os.environ["STAGEWISE_CACHE"])
    transformers.AutoModelForCausalLM.from_pretrained(downloaded(name), num_hidden_layers=blocks).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder
