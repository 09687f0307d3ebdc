"""One GRPO-style step on a tiny causal model, with packed micro-batches and no padding."""

import torch
from torch import Tensor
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
    """Several answers to each prompt, with their advantages."""
    prompts = NestedBatch(prompt=Ragged(PROMPTS), name=[f"task {i}" for i in range(len(PROMPTS))])
    rows = prompts.repeat_interleave(GROUP)
    padded = rows.to_padded({"prompt": PAD}, pad_side="left", mask="real")
    ids = model.generate(
        padded["prompt"],
        attention_mask=padded["real"],
        do_sample=True,
        max_new_tokens=10,
        suppress_tokens=[PAD],
    )
    is_answer = (torch.arange(ids.shape[1]) >= padded["prompt"].shape[1]).expand_as(ids)
    rows.update(ids=ids, is_answer=is_answer, real=ids != PAD)
    rows = rows.to_ragged("ids", "is_answer", mask="real").exclude("real")

    # The reward is the number of even tokens in the answer.
    hits = (rows["ids"].values % 2 == 0) & rows["is_answer"].values
    reward = rows["ids"].with_values(hits).reduce("sum").float().view(-1, GROUP)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    rows["advantage"] = advantage.flatten()
    return rows


def packed_loss(model: LlamaForCausalLM, rows: NestedBatch) -> Tensor:
    """The sum over rows. The model sees where each one starts from its positions."""
    ids, is_answer = rows["ids"], rows["is_answer"]
    logits = model(ids.values[None], position_ids=ids.positions()[None], use_cache=False).logits[0]
    # Each token is predicted at the place before it. A row's first is never part of the answer.
    log_probs = logits.roll(1, 0).log_softmax(-1).gather(1, ids.values[:, None])[:, 0]
    totals = ids.with_values(log_probs * is_answer.values).reduce("sum")
    return -(rows["advantage"] * totals / is_answer.reduce("sum")).sum()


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
