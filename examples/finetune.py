"""Fine-tune DistilGPT-2 on packed rows, with the prompts left out of the loss."""

# Needs: transformers

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tdict import NestedBatch, Ragged

MODEL, IGNORED, TOKENS_PER_STEP = "distilbert/distilgpt2", -100, 64
PAIRS = [
    ("Q: What do bees make?\nA:", " Honey."),
    ("Q: Which planet is nearest to the Sun?\nA:", " Mercury is the nearest."),
    ("Q: Two and two?\nA:", " Four."),
    ("Q: Why does ice float on water?\nA:", " It is less dense than the liquid."),
    ("Q: Name a primary colour.\nA:", " Red is one of them."),
    ("Q: How many legs does a spider have?\nA:", " Eight."),
]


def tokenize() -> NestedBatch:
    """Each prompt followed by its response and an end token, with labels for the last two."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, response = (
        Ragged(tokenizer(list(texts)).input_ids) for texts in zip(*PAIRS, strict=True)
    )
    ignored = prompt.with_values(torch.full_like(prompt.values, IGNORED))
    return NestedBatch(
        input_ids=Ragged.cat([prompt, response, tokenizer.eos_token_id], dim=1),
        labels=Ragged.cat([ignored, response, tokenizer.eos_token_id], dim=1),
    )


def packed_loss(model: PreTrainedModel, rows: NestedBatch) -> Tensor:
    """The loss of all rows as one long sequence. The positions show where each row starts."""
    ids, labels = rows["input_ids"], rows["labels"]
    # A row's first label is ignored, so no token is predicted from the row before it.
    inputs = {"input_ids": ids.values, "labels": labels.values, "position_ids": ids.positions()}
    return model(**{key: x[None] for key, x in inputs.items()}, use_cache=False).loss


def padded_loss(model: PreTrainedModel, rows: NestedBatch) -> Tensor:
    """The same loss in the usual way, for comparison."""
    padded = rows.to_padded({"input_ids": 0, "labels": IGNORED})
    mask = (rows["input_ids"] >= 0).to_padded(value=False)
    return model(**padded, attention_mask=mask).loss


def main() -> None:
    torch.manual_seed(0)
    model, rows = AutoModelForCausalLM.from_pretrained(MODEL), tokenize()
    print(rows)
    with torch.no_grad():
        before, padded = packed_loss(model, rows), padded_loss(model, rows)
    torch.testing.assert_close(before, padded)
    print(f"the packed loss {before:.4f} equals the padded loss {padded:.4f}")

    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    model.train()
    for _ in range(3):
        for minibatch in rows.minibatches(TOKENS_PER_STEP, by="input_ids", shuffle=True):
            optimizer.zero_grad()
            packed_loss(model, minibatch).backward()
            optimizer.step()
    with torch.no_grad():
        after = packed_loss(model.eval(), rows)
    print(f"the loss {'fell' if after < before else 'rose'} to {after:.4f}")


if __name__ == "__main__":
    main()
