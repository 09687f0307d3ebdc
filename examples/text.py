"""Pads tokenised text in a DataLoader and feeds it to DistilBERT. Downloads about 270 MB."""

# Needs: transformers

import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from tdict import NestedBatch

MODEL = "distilbert/distilbert-base-uncased"
TEXTS = [
    "The cat sat on the mat.",
    "Interest rates rose again in the third quarter, to the dismay of borrowers.",
    "A kitten is resting on the rug.",
    "Banks are charging more for loans.",
]


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    samples = [{**tokenizer(text, return_token_type_ids=False), "text": text} for text in TEXTS]
    collator = NestedBatch.collator(pad={"input_ids": tokenizer.pad_token_id, "attention_mask": 0})

    results = NestedBatch()
    for batch in DataLoader(samples, batch_size=2, collate_fn=collator):
        texts = batch.pop("text")
        with torch.no_grad():
            tokens = model(**batch).last_hidden_state
        pooled = (tokens * batch["attention_mask"][..., None]).sum(1)
        results.extend({"text": texts, "vector": torch.nn.functional.normalize(pooled)})

    similarity = (results["vector"] @ results["vector"].T).fill_diagonal_(-1)
    for row, nearest in zip(results.rows, results[similarity.argmax(1)].rows, strict=True):
        print(f"{row['text']!r} is nearest to {nearest['text']!r}")


if __name__ == "__main__":
    main()
