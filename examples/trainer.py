"""Fine-tune a causal language model with the Hugging Face Trainer, on the responses only."""

# Needs: transformers accelerate

import tempfile

import torch
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from tdict import NestedBatch, Pad, Ragged

IGNORED = -100
SOUNDS = {"cow": " It says moo.", "dog": " It barks.", "cat": " It purrs, and it says meow."}
PAIRS = [
    (f"Q: What sound comes from {which} {animal}?\nA:", sound)
    for which in ("a", "the", "my", "your", "that old", "a small", "a very big", "the farmer's")
    for animal, sound in SOUNDS.items()
]


def tokenize(tokenizer: PreTrainedTokenizerBase) -> NestedBatch:
    """Each prompt followed by its response and an end token, with labels for the last two."""
    prompts, responses = [pair[0] for pair in PAIRS], [pair[1] for pair in PAIRS]
    prompt = Ragged(tokenizer(prompts).input_ids)
    response = Ragged(tokenizer(responses, add_special_tokens=False).input_ids)
    end = tokenizer.eos_token_id
    return NestedBatch(
        input_ids=Ragged.cat([prompt, response, end], dim=1),
        labels=Ragged.cat([torch.full_like(prompt, IGNORED), response, end], dim=1),
        text=prompts,
    )


def answer(
    model: GPT2LMHeadModel, tokenizer: PreTrainedTokenizerBase, prompts: list[str]
) -> list[str]:
    end = tokenizer.eos_token_id
    questions = NestedBatch(input_ids=Ragged(tokenizer(prompts).input_ids))
    inputs = questions.to_padded(Pad(end, side="left", mask="attention_mask")).to(model.device)
    generated = model.eval().generate(**inputs, max_new_tokens=12, pad_token_id=end)
    new_tokens = generated[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(new_tokens, skip_special_tokens=True)


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    data = tokenize(tokenizer)
    print(data)
    test, train = data[torch.randperm(len(data.rows))].tensor_split([4])
    collator = NestedBatch.collator(
        pad={"input_ids": Pad(tokenizer.eos_token_id, mask="attention_mask"), "labels": IGNORED},
        exclude="text",
    )

    # A tiny model keeps the run short. For real work, use AutoModelForCausalLM.from_pretrained.
    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=40,
            per_device_train_batch_size=4,
            learning_rate=0.02,
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(
            model,
            arguments,
            data_collator=collator,
            train_dataset=train.rows,
            eval_dataset=test.rows,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"the test loss {'fell' if after < before else 'rose'} from {before:.2f} to {after:.2f}")

    test["answer"] = answer(model, tokenizer, test["text"])
    for row in test.rows:
        print(repr(row["text"] + row["answer"]))


if __name__ == "__main__":
    main()
