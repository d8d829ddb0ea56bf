"""Fine-tune a model on its own weights and on quantized ones, and compare the held-out losses.

    python benchmarks/finetune_types.py [MODEL] [--types q8_0 q4_k_m]

The rows are paragraphs of Python's reference manual, which comes with Python. All options but the epochs are defaults.
"""

import argparse
import random
import tempfile
from pydoc_data.topics import topics

import pyggml as gg

N_TRAINED = 100
N_HELD_OUT = 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--types", nargs="+", default=["q8_0"])
parser.add_argument("-t", "--threads", type=int)
args = parser.parse_args()

paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
texts = sorted(text for text in paragraphs if 300 < len(text) < 600)
rows = [{"text": text} for text in random.Random(0).sample(texts, N_TRAINED + N_HELD_OUT)]

float_loss = None
for type in [None, *args.types]:
    with tempfile.TemporaryDirectory() as folder:
        result = gg.finetune(
            args.model, rows, folder, quantize=type, epochs=1, held_out=N_HELD_OUT, n_threads=args.threads
        )
    first, *_, last = result.held_out_losses.values()
    float_loss = float_loss or last
    print(f"{type or 'float'}: {first:.4f} before, {last:.4f} after ({last / float_loss - 1:+.2%})", flush=True)
