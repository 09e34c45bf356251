//! What transformers and PEFT call a model's parts.

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
/// A block's linears.
pub(crate) const LINEARS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
/// The factors of a linear's adapter.
pub(crate) const LORA_A: &str = "lora_A.weight";
pub(crate) const LORA_B: &str = "lora_B.weight";
/// What PEFT's files put before a parameter's name.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

pub(crate) fn is_factor(param: &str) -> bool {
    param.ends_with(LORA_A) || param.ends_with(LORA_B)
}

/// Whether this is the embedding or the head, which have a row for each token.
pub(crate) fn is_table(param: &str) -> bool {
    param == EMBEDDING || param == HEAD
}

pub(crate) fn module_of(param: &str) -> &str {
    param.rsplit_once('.').map_or(param, |(module, _)| module)
}
