"""QLoRA with transformers, bitsandbytes and PEFT, on the model that `--bench qlora -- --model DIR` leaves.

Two processes of one thread each hold the whole NF4 base, and average their adapters' gradients.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import common


def main(args: argparse.Namespace) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from torch.nn.parallel import DistributedDataParallel
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    common.join_group(with_deepspeed=False)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    base = LlamaForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, device_map="cpu", quantization_config=nf4)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=common.LINEARS)).train()
    model = DistributedDataParallel(adapted)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True, **common.ADAMW)

    generator = torch.Generator().manual_seed(common.rank())
    seconds = []
    for _ in range(1 + args.steps):
        ids = torch.randint(base.config.vocab_size, (1, args.tokens), generator=generator)
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)

    per_rank = common.from_all_ranks(seconds[1:])
    slowest = [max(times) for times in zip(*per_rank, strict=True)]
    common.emit(
        bench="qlora", ranks=len(per_rank), tokens_per_s=len(per_rank) * args.tokens / statistics.median(slowest),
        **common.spread("s_per_step", slowest), peak_rss_mib=common.from_all_ranks(common.status_mib("VmHWM")),
    )


if __name__ == "__main__":
    cli = common.parser(__doc__)
    cli.add_argument("--model", required=True, help="the folder of the unquantised model")
    cli.add_argument("--tokens", type=int, default=256)
    cli.add_argument("--steps", type=int, default=2)
    sys.exit(common.launch(cli.parse_args(), 2, main))
