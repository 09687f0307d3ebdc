"""Tokenises text into a ragged corpus, saves and maps it, and trains through workers."""

# Needs: transformers

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import AutoTokenizer

from tdict import NestedBatch, Ragged

TOKENS_PER_MINIBATCH = 512
SUBJECTS = ["The film", "Her second novel", "That little place by the station", "It"]
VERDICTS = {"was dull": 0, "went on far too long": 0, "was a joy": 1, "is worth every penny": 1}
ASIDES = ["", ", I think", ", though nobody else in our party seemed to agree with me"]


class Minibatches(IterableDataset):
    """Each worker packs its own share of the corpus. None of it is copied to get there."""

    def __init__(self, corpus: NestedBatch) -> None:
        self.corpus = corpus

    def __iter__(self) -> Iterator[NestedBatch]:
        worker = get_worker_info()
        share = self.corpus[worker.id :: worker.num_workers] if worker else self.corpus
        return share.minibatches(TOKENS_PER_MINIBATCH, by="ids", shuffle=True)


def main() -> None:
    torch.manual_seed(0)
    parts = list(itertools.product(SUBJECTS, VERDICTS, ASIDES)) * 40
    texts = [f"{subject} {verdict}{aside}." for subject, verdict, aside in parts]
    labels = torch.tensor([VERDICTS[verdict] for _, verdict, _ in parts])
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    ids = Ragged(tokenizer(texts)["input_ids"])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "corpus.safetensors"
        NestedBatch(ids=ids, text=Ragged(texts), label=labels).save(path)
        corpus = NestedBatch.load(path, mmap=True)
        print(corpus)

        model = torch.nn.EmbeddingBag(len(tokenizer), 2, include_last_offset=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.2)
        for epoch in range(2):
            right = rows = 0
            for batch in DataLoader(Minibatches(corpus), batch_size=None, num_workers=2):
                logits = model(batch["ids"].values, batch["ids"].offsets)  # no padding
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, batch["label"]).backward()
                optimizer.step()
                right += (logits.argmax(1) == batch["label"]).sum().item()
                rows += len(batch.rows)
            print(f"epoch {epoch}: {right} of {rows} right")
        print(f"last seen: {batch[0]['text']!r}")


if __name__ == "__main__":
    main()
