"""Fine-tune the pretrained distilgpt2 for a few steps, and print what gradvitals makes of it.

    python examples/finetune_distilgpt2.py
    python examples/finetune_distilgpt2.py --learning-rate 1e-2 --dir runs/too-fast

The model (350 MB) is downloaded on first use. The text is the language reference that comes with
Python, so there is no data set to fetch.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradvitals as gv
from gradvitals.adapters.transformers import VitalsCallback

MODEL = "distilbert/distilgpt2"
LENGTH = 32


def passages(model: str) -> list[dict[str, list[int]]]:
    text = " ".join(" ".join(topics.values()).split())[:60_000]
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--dir", default="runs/distilgpt2", help="the run's folder")
    options = parser.parse_args()

    rows = passages(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=max(options.steps // 2, 1),
            logging_steps=4,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=False,
        )
        Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            train_dataset=rows[8:],
            eval_dataset=rows[:8],
            callbacks=[VitalsCallback(options.dir)],
        ).train()

    run = gv.load(options.dir)
    print("\nstep    loss  gradient norm  after clipping")
    columns = (run.series(key).values for key in ("loss", "grad/norm", "grad_applied/norm"))
    for step, loss, norm, applied in zip(run.series("loss").steps, *columns, strict=True):
        print(f"{step:4}  {loss:6.3f}  {norm:13.3f}  {applied:14.3f}")
    print()
    for finding in gv.diagnose(run) or ["The diagnosis has no findings."]:
        print(finding)


if __name__ == "__main__":
    main()
