"""chat/: what `AutoTokenizer` makes of a folder's settings, Python's values of expressions, and Parquet by pyarrow."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from .common import Json, write_json

TEXTS = [" Yes it's  12345 cafe\u0301\n\n", "Yes</s>Yes <s> Yes <new> Yes<old>Yes<|endoftext|> <pad> [x] 梯"]


def _token(content: str, **options: bool) -> Json:
    return {"content": content, "special": True, "normalized": False} | options


LISTED = {"0": _token("<unk>"), "1": _token("<s>"), "2": _token("</s>", rstrip=True)}
# The model's type, the tokenizer's class, its other settings, and other files.
SETTINGS: list[tuple[str, str | None, Json, Json]] = [
    ("llama", None, {}, {}),
    ("llama", "PreTrainedTokenizerFast", {"add_bos_token": False, "add_eos_token": True}, {}),
    ("llama", "LlamaTokenizer", {}, {}),
    ("llama", "LlamaTokenizerFast", {"legacy": True}, {}),
    ("llama", "LlamaTokenizer", {"legacy": True, "add_prefix_space": False}, {}),
    ("llama", "LlamaTokenizer", {"legacy": False, "added_tokens_decoder": LISTED, "pad_token": "<pad>"}, {}),
    ("llama", "CodeLlamaTokenizer", {}, {}),
    ("llama", "GPT2Tokenizer", {"add_prefix_space": True}, {}),
    ("llama", "GPT2Tokenizer", {"eos_token": "</s>"}, {}),
    ("mistral", "LlamaTokenizer", {"legacy": False}, {}),
    ("qwen2", "LlamaTokenizerFast", {"eos_token": "</s>"}, {}),
    ("qwen3", None, {}, {}),
    ("qwen3", "PreTrainedTokenizerFast", {}, {}),
    ("llama", None, {"added_tokens_decoder": LISTED | {"900": _token("<new>", lstrip=True, special=False)}}, {}),
    ("llama", None, {"additional_special_tokens": ["[x]", "<new>"], "image_token": "<pad>"}, {}),
    ("llama", None, {"extra_special_tokens": {"tool_token": "<new>"}, "mask_token": "[x]"}, {}),
    ("llama", None, {"eos_token": "</s>", "split_special_tokens": True}, {}),
    (
        "llama",
        "LlamaTokenizer",
        {"pad_token": "[x]"},
        {
            "special_tokens_map.json": {"pad_token": _token("<pad>", lstrip=True)},
            "added_tokens.json": {"<new>": 900},
        },
    ),
    ("llama", None, {"added_tokens_decoder": LISTED}, {"special_tokens_map.json": {"pad_token": "<pad>"}}),
]

SUBJECT = " \x1fThey're 3rd\tÉtÉ ß,a,,b\r\nc\u2028 "
METHODS = """
    strip() lstrip('\\x20\\x1fT') rstrip() split() split(',') split(',',1) split(None,2) split(maxsplit=1)
    rsplit(',',1) rsplit(None,1) rsplit() splitlines() splitlines(true) partition(',') rpartition(',') rpartition('z')
    partition('z') removeprefix('\\x20') removesuffix('z') find('ß') find(',',21) find('',99) rfind(',',0,-8) index('a')
    rindex(',') count(',') count(',',22) count('') startswith('They',2) startswith(('a','\\x20')) endswith('b',0,-5)
    title() capitalize() swapcase() casefold() upper() lower() istitle() isspace() expandtabs(4) replace(',','-',2)
    center(37,'*') center(36) ljust(35,'.') rjust(35) split(sep=',')
"""
EXPRESSIONS = [
    *(f"s.{method} | tojson" for method in METHODS.split()),
    *"s|trim s|length '-5'.zfill(4) '½'.isdigit() '²'.isdigit() '²'.isdecimal() '١٢'.isdecimal()".split(),
    *"d d|tojson d|tojson(true) d|tojson(indent=2,sort_keys=true) d|tojson(indent='\\t') d|tojson(indent=0)".split(),
    *"d|tojson(separators=(',',':')) {1:none}|tojson f|tojson f[0] f[2]|string d.keys()|list d.get('z',1)".split(),
    "'Ab'.istitle()",
    "[none, 'a', [], 1] | select('iterable') | list | length",
    "[none, 'a', [], {}] | select('sequence') | list | length",
]
VARIABLES: Json = {
    "s": SUBJECT,
    "d": {"b": ["<é🦀\x7f\x01", 2.0, None, True], "a": {}, "c": "it's"},
    "f": [1e-7, 0.0001, 1e16, 1e15, 1.5e300, 0.00001, -0.0],
}

ROWS: list[Json] = [
    {"id": 1, "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "梯度"}]},
    {
        "id": 2,
        "messages": [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": "x", "train": False},
            {"role": "user", "content": "r"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
        ],
    },
    {"id": 3, "input_ids": [5, 6, 7], "completion_mask": [False, False, True]},
]


def _vocabularies() -> dict[str, Tokenizer]:
    """Llama 1's kind, whose special tokens are normalized, and a byte-level one that splits digits as SmolLM's does."""
    pieces = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    bytewise = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.pre_tokenizer = words
    for tokenizer in pieces, bytewise:
        special = [AddedToken(text, special=True, normalized=tokenizer is pieces) for text in ("<unk>", "<s>", "</s>")]
        trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=special, show_progress=False)
        tokenizer.train_from_iterator([*TEXTS, TEXTS[0], " Yes" * 9, "12345" * 9, "café"], trainer)
        tokenizer.add_tokens(["<old>"])
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bytewise.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    return {"pieces": pieces, "bytes": bytewise}


def _cases(vocabularies: dict[str, Tokenizer]) -> list[Json]:
    cases = []
    for model_type, name, settings, others in SETTINGS:
        declared = {"tokenizer_class": name} if name else {}
        files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": declared | settings} | others
        ids = {}
        for kind, stored in vocabularies.items():
            with tempfile.TemporaryDirectory() as folder:
                stored.save(f"{folder}/tokenizer.json")
                for file, content in files.items():
                    Path(folder, file).write_text(json.dumps(content), encoding="utf-8")
                ids[kind] = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
        cases.append({"files": files, "ids": ids})
    return cases


def _value(expression: str) -> str:
    rendered, _ = render_jinja_template([[{"role": "user"}]], chat_template="{{ " + expression + " }}", **VARIABLES)
    return str(rendered[0])


def generate(out: Path) -> None:
    vocabularies = _vocabularies()
    for kind, stored in vocabularies.items():
        stored.save(str(out / f"{kind}.json"), pretty=False)
    write_json(out / "tokenizers.json", {"texts": TEXTS, "cases": _cases(vocabularies)})
    values = {expression: _value(expression) for expression in EXPRESSIONS}
    write_json(out / "expressions.json", {"variables": VARIABLES, "values": values})

    write_json(out / "rows.json", ROWS)
    table = pa.Table.from_struct_array(pa.array(ROWS))
    codecs = ["snappy", "zstd", "gzip", "lz4", "none"]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, f"{folder}/plain.parquet")
        columns = [column.path for column in pq.ParquetFile(f"{folder}/plain.parquet").schema]
    compression = {column: codecs[at % len(codecs)] for at, column in enumerate(columns)}
    pq.write_table(table, out / "rows.parquet", compression=compression, row_group_size=2, store_schema=False)
