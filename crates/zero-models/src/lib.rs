//! Llama models and LoRA for zero-partition, with Hugging Face and PEFT files.
