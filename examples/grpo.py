"""One GRPO-style step on a tiny causal model, with packed micro-batches and no padding."""

# Needs: transformers

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

from tdict import NestedBatch, Ragged

PAD, END, VOCABULARY = 0, 1, 12
GROUP, TOKENS_PER_MICRO_BATCH = 4, 48
PROMPTS = [[5, 6, 7], [8], [9, 4, 4, 3, 2], [10, 11]]


def tiny_model() -> LlamaForCausalLM:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **sizes, **tokens))


def roll_out(model: LlamaForCausalLM) -> NestedBatch:
    """Several responses to each prompt, with their advantages."""
    prompts = NestedBatch(prompt=Ragged(PROMPTS), name=[f"task {i}" for i in range(len(PROMPTS))])
    rows = prompts.repeat_interleave(GROUP)
    padded = rows["prompt"].to_padded(PAD, side="left")
    generated = model.generate(
        padded,
        attention_mask=padded != PAD,
        do_sample=True,
        max_new_tokens=10,
        suppress_tokens=[PAD],
    )
    response = Ragged(generated[:, padded.shape[1] :])
    response = response[response != PAD]
    rows["ids"] = Ragged.cat([rows["prompt"], response], dim=1)

    # The reward is the number of even tokens in the response.
    reward = (response % 2 == 0).reduce("sum").float().view(-1, GROUP)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    rows["advantage"] = advantage.flatten()
    return rows


def packed_loss(model: LlamaForCausalLM, rows: NestedBatch) -> Tensor:
    """The sum over rows. The model sees where each one starts from its positions."""
    inputs, targets = rows["ids"][:, :-1], rows["ids"][:, 1:]
    positions = inputs.positions()[None]
    logits = model(inputs.values[None], position_ids=positions, use_cache=False).logits[0]
    log_probs = targets.with_values(-cross_entropy(logits, targets.values, reduction="none"))
    of_response = log_probs.slice_rows(start=rows["prompt"].lengths - 1)
    return -(of_response * rows["advantage"]).reduce("mean").sum()


def accumulate_gradients(model: LlamaForCausalLM, rows: NestedBatch) -> float:
    total = 0.0
    for micro_batch in rows.minibatches(TOKENS_PER_MICRO_BATCH, by="ids"):
        loss = packed_loss(model, micro_batch) / len(rows.rows)
        loss.backward()
        total += loss.item()
    return total


def main() -> None:
    torch.manual_seed(0)
    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = roll_out(model)
    print(rows)
    before = accumulate_gradients(model, rows)
    optimizer.step()
    after = packed_loss(model, rows).item() / len(rows.rows)
    print(f"the loss {'fell' if after < before else 'rose'} from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    main()
