"""chat/: conversations as `apply_chat_template` tokenizes and masks them, under the templates in that folder."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from . import tokens
from .common import Json, write_json

TEMPLATES = Path(__file__).parent.parent / "chat"
SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>".split()
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": [1, 2.5], "a": "<é>", "c": {}}}}


def _turns(*turns: tuple[str, str]) -> list[Json]:
    return [{"role": role, "content": content} for role, content in turns]


CONVERSATIONS: list[Json] = [
    {"messages": _turns(("user", "Yes"), ("assistant", "Yes"))},
    {
        "messages": _turns(
            ("system", "Count."),
            ("user", "naïve 梯度?"),
            ("assistant", "<think>\nhm\n</think>\n\n🦀 one "),
            ("user", "assistant\n"),
            ("assistant", "<think>\nso\n</think>\n\ntwo"),
        )
    },
    {
        "messages": [
            *_turns(("user", "Add.")),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            *_turns(("tool", "3.5"), ("assistant", "3.5")),
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": {"required": []}}}],
    },
]


def _tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level, with a few merges. It adds `<s>` by itself, which a chat must not get twice."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator([json.dumps(CONVERSATIONS), " Yes" * 9], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def generate(out: Path, _variant: int) -> None:
    tokenizer = _tokenizer()
    answers: dict[str, list[Json]] = {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        answers[path.stem] = []
        for case in CONVERSATIONS:
            chat = tokenizer.apply_chat_template(
                case["messages"],
                tools=case.get("tools"),
                chat_template=path.read_text(encoding="utf-8"),
                return_assistant_tokens_mask=True,
            )
            ids, mask = chat["input_ids"], chat["assistant_masks"]
            labels = [token if kept else -100 for token, kept in zip(ids, mask, strict=True)]
            answers[path.stem].append({"input_ids": ids, "labels": labels})
    write_json(out / "chat" / "answers.json", {"conversations": CONVERSATIONS, "answers": answers})
    tokenizer.backend_tokenizer.save(str(out / "chat" / "tokenizer.json"), pretty=False)
    tokens.generate(out / "chat")
