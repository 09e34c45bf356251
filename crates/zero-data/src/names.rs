//! The names of the fields that can affect a sample.

/// The fields that make each format, in the order in which formats are tried.
pub const FORMATS: [&[&str]; 5] = [
    &["input_ids"],
    &["messages", "conversations"],
    &["prompt", "completion"],
    &["instruction", "output"],
    &["text"],
];
/// Each says which of `input_ids` are learned.
pub const MASKS: [&str; 9] = [
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "completion_mask",
    "completion_masks",
    "response_mask",
    "loss_mask",
    "loss_masks",
    "loss_weights",
];
/// As a list beside `input_ids`, each may be the labels or a classifier's targets.
pub const NEAR_LABELS: [&str; 2] = ["label_ids", "label"];
pub const PREFERENCES: [&str; 10] = [
    "chosen",
    "rejected",
    "chosen_response",
    "rejected_response",
    "chosen_messages",
    "rejected_messages",
    "chosen_input_ids",
    "rejected_input_ids",
    "chosen_ids",
    "rejected_ids",
];
/// Each says whether the answer is a good one.
pub const RATINGS: [&str; 2] = ["label", "kto_tag"];
pub const MEDIA: [&str; 10] = [
    "image",
    "images",
    "image_url",
    "image_path",
    "pixel_values",
    "video",
    "videos",
    "audio",
    "audios",
    "input_features",
];
/// Each says where the documents of a row that was packed in advance start.
pub const PACKING: [&str; 6] =
    ["position_ids", "seq_lengths", "seq_lens", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"];
/// Each would scale a whole sample's loss.
pub const WEIGHTS: [&str; 3] = ["loss_weight", "loss_scale", "sample_weight"];
/// As 0 or false, each asks not to learn the sample. With any other value it is an ordinary column.
pub const SWITCHES: [&str; 3] = ["weight", "train", "training"];
const OTHERS: [&str; 9] = [
    "labels",
    "attention_mask",
    "input",
    "system",
    "history",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
];

/// Whether a field can change what a sample trains, or have it refused.
pub fn is_known(name: &str) -> bool {
    let others: [&[&str]; 9] =
        [&OTHERS, &MASKS, &NEAR_LABELS, &SWITCHES, &PREFERENCES, &RATINGS, &MEDIA, &PACKING, &WEIGHTS];
    FORMATS.iter().chain(&others).any(|names| names.contains(&name))
}

/// What is wrong with a sample whose fields, called `names`, make no format.
pub fn unknown_format(names: &[String]) -> String {
    let names: Vec<_> = names.iter().map(|name| format!("`{}`", name.escape_debug())).collect();
    format!(
        "has neither `text` nor `input_ids`, `messages`, `prompt` with `completion`, or `instruction` with `output`; \
         its fields are {:.400}; name those to use, as in --columns prompt=question,completion=answer",
        if names.is_empty() { "none".to_owned() } else { names.join(", ") }
    )
}
