"""Generates text with half of a model's weights on the device, and compares policies on that run.

pip install torch transformers
python examples/python/offload.py
"""

import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import um

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)

with tempfile.TemporaryDirectory() as folder:
    trace = Path(folder, "run.umtrace")
    manager = um.Manager("160MiB", record=trace)
    model = um.torch.from_pretrained(NAME, manager=manager)

    prompt = tokenizer("Memory is", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))

    manager.finish_recording()
    for outcome in um.replay(trace, ["auto", "lru"]):
        print(f"{outcome.policy}: {outcome.bytes_to_device >> 20} MiB to the device")
