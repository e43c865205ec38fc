"""Fine-tunes a pretrained Hugging Face text classifier with and without SMART, and compares their robustness.

    pip install transformers
    python examples/text_classifier.py [--model NAME] [--data FILE]

FILE has one `label<TAB>text` per line. Without it, the task is to assign docstring summaries of Python's standard
library to their package, which needs no download. The threat model is an L2 ball around a text's word embeddings.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

import lightning as L
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_adv import L2, PGD, AdversarialClassifier, Ensemble, Report, evaluate
from lightning_adv.methods import SMART, Madry

PACKAGES = "asyncio", "email", "logging"


def read_docstring_summaries() -> list[tuple[str, str]]:
    """Return `(package, first line of a docstring)` for the functions and classes of `PACKAGES`."""
    packages_by_text = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    packages_by_text[ast.get_docstring(node).splitlines()[0]] = package
    return [(package, text) for text, package in packages_by_text.items()]


def read_examples(path: Path) -> list[tuple[str, str]]:
    """Return `(label, text)` for each line of a tab-separated file."""
    lines = filter(None, path.read_text(encoding="utf-8").splitlines())
    return [(label, text) for label, text in (line.split("\t", 1) for line in lines)]


def main(argv: list[str] | None = None) -> list[Report]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--examples", type=int, help="the number of examples to use; a fifth is the test set")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--eps", type=float, default=0.2, help="the L2 radius, over all embeddings of a text")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--pgd-steps", type=int, help="evaluate with PGD instead of the full attack ensemble")
    args = parser.parse_args(argv)

    examples: Any = read_examples(args.data) if args.data else read_docstring_summaries()
    examples = random.Random(0).sample(examples, len(examples))[: args.examples]
    classes = sorted({label for label, _ in examples})
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def collate(rows: list[tuple[str, str]]) -> Any:
        texts = [text for _, text in rows]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=args.max_tokens, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].new_tensor([classes.index(label) for label, _ in rows])}

    test_count = len(examples) // 5
    train_loader = DataLoader(examples[test_count:], batch_size=16, shuffle=True, collate_fn=collate)
    test_loader = DataLoader(examples[:test_count], batch_size=64, collate_fn=collate)
    threat = L2(args.eps, bounds=None)
    attack = PGD(steps=args.pgd_steps) if args.pgd_steps else Ensemble()
    reports = []
    for name, method in {"Standard fine-tuning": Madry(clean_fraction=1), "SMART": SMART()}.items():
        L.seed_everything(0)
        model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(classes)).train()
        # Token ids have no gradient, so the attack perturbs the output of the embedding layer.
        embedding = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
        optimizer = {"name": "AdamW", "lr": args.lr}
        module = AdversarialClassifier(model, threat, PGD(steps=1), method, embedding=embedding, optimizer=optimizer)
        L.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False).fit(module, train_loader)
        reports.append(evaluate(model, test_loader, threat, attack, embedding=embedding))
        print(f"{name}:\n{reports[-1]}\n")
    return reports


if __name__ == "__main__":
    main()
