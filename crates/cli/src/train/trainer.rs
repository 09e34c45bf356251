//! The flags of Hugging Face's `TrainingArguments` and its training scripts, rewritten as ours before parsing.
//!
//! Each one works, is noted as having no effect on what is trained, or is refused with what to use instead.

use std::ffi::OsString;

use anyhow::Result;

use crate::status::refuse;

/// Flags that are ours under another name.
const RENAMED: &[(&str, &str)] = &[
    ("adam-epsilon", "eps"),
    ("block-size", "seq-len"),
    ("cutoff-len", "seq-len"),
    ("ddp-timeout", "timeout"),
    ("deepspeed", "config"),
    ("deepspeed-config", "config"),
    ("eval-steps", "eval-every"),
    ("gradient-accumulation-steps", "accumulation"),
    ("learning-rate", "lr"),
    ("logging-dir", "tensorboard"),
    ("lr-scheduler-type", "lr-scheduler"),
    ("max-grad-norm", "gradient-clipping"),
    ("max-length", "seq-len"),
    ("max-seq-length", "seq-len"),
    ("max-steps", "steps"),
    ("model-max-length", "seq-len"),
    ("model-name-or-path", "model"),
    ("model-revision", "revision"),
    ("num-train-epochs", "epochs"),
    ("optim", "optimizer"),
    ("output-dir", "out"),
    ("per-device-train-batch-size", "micro-batch"),
    ("save-steps", "save-every"),
    ("save-total-limit", "keep"),
    ("train-file", "data"),
    ("validation-file", "eval-data"),
];

/// Switches, which Trainer also takes with `True` or `False` after them, and what each one turns on.
const SWITCHES: &[(&str, &str)] = &[
    ("activation-checkpointing", "--recompute"),
    ("bf16", "--precision=bf16"),
    ("eval-on-start", "--eval-on-start"),
    ("fp16", "--precision=fp16"),
    ("gradient-checkpointing", "--recompute"),
    ("overwrite-output-dir", "--overwrite"),
    ("resume-from-checkpoint", "--resume"),
    ("use-cpu", "--device=cpu"),
];

/// Flags about logging, loading and speed, which change no weight.
const INERT: &[&str] = &[
    "attn-implementation",
    "dataloader-num-workers",
    "dataloader-persistent-workers",
    "dataloader-pin-memory",
    "dataloader-prefetch-factor",
    "ddp-backend",
    "ddp-bucket-cap-mb",
    "ddp-find-unused-parameters",
    "disable-tqdm",
    "do-eval",
    "do-train",
    "eval-accumulation-steps",
    "full-determinism",
    "gradient-checkpointing-kwargs",
    "local-rank",
    "log-level",
    "log-on-each-node",
    "logging-first-step",
    "logging-steps",
    "logging-strategy",
    "per-device-eval-batch-size",
    "prediction-loss-only",
    "remove-unused-columns",
    "run-name",
    "save-safetensors",
    "skip-memory-metrics",
    "tf32",
    "torch-compile",
    "use-liger-kernel",
];

/// Flags with the values that ask for what we do anyway, and the advice for any other value.
const LIMITED: &[(&str, &[&str], &str)] = &[
    ("auto-find-batch-size", &["false"], "`zero plan` shows what a --micro-batch needs"),
    ("average-tokens-across-devices", &["true"], "the loss is always the mean over all ranks' tokens"),
    ("data-seed", &[], "--seed also seeds the shuffle"),
    ("dataloader-drop-last", &["false"], "an epoch's last step takes what is left, weighted by its tokens"),
    ("dataset-name", &[], "download the data set's files, and give them to --data"),
    ("dtype", &["auto"], "use --precision fp32, bf16 or fp16"),
    ("fsdp", &[], "leave it out: ZeRO-3, the default, shards as FSDP does"),
    ("fsdp-config", &[], "use --config with a DeepSpeed config"),
    ("greater-is-better", &["false"], "--keep-best follows the lowest evaluation loss"),
    ("group-by-length", &["false"], "--pack spares the padding, and keeps the shuffle"),
    ("ignore-data-skip", &["false"], "a resumed run always goes on at its place in the data, at no cost"),
    ("label-smoothing-factor", &["0", "0.0"], "the loss is plain cross-entropy"),
    ("load-best-model-at-end", &["false"], "use --keep-best, and then `zero export OUT/best --out DIR`"),
    ("lr-scheduler-kwargs", &[], "put the schedule's parameters in the `scheduler` section of --config"),
    ("metric-for-best-model", &["loss", "eval_loss"], "--keep-best follows the lowest evaluation loss"),
    ("neftune-noise-alpha", &["0", "0.0"], "no noise is added to embeddings"),
    ("optim-args", &[], "use --betas, --eps and --momentum, or the `optimizer` section of --config"),
    ("push-to-hub", &["false"], "upload OUT/final with `hf upload`"),
    ("report-to", &["none"], "use --tensorboard DIR, or follow OUT/metrics.jsonl"),
    ("save-only-model", &["false"], "checkpoints are whole; `zero export` takes the model out of one"),
    ("torch-dtype", &["auto"], "use --precision fp32, bf16 or fp16"),
    ("use-peft", &["false"], "--lora RANK trains an adapter"),
];

/// Trainer's interval for `--save_strategy steps` and `--eval_strategy steps`.
const DEFAULT_INTERVAL: u32 = 500;

/// A flag with dashes for its underscores, and the value that follows it.
struct Flag {
    name: String,
    value: Option<OsString>,
    /// Whether it was written as `--name=value`.
    joined: bool,
}

/// A command line in our own flags.
#[derive(Debug, Default)]
pub struct Translated {
    pub words: Vec<OsString>,
    /// The flags that were dropped because they change nothing here.
    pub inert: Vec<String>,
}

/// Rewrites the `words` that follow `zero train`.
pub fn translate(words: &[OsString]) -> Result<Translated> {
    let flags: Vec<_> = (0..words.len()).filter_map(|at| Flag::parse(&words[at..])).collect();
    let (mut translated, mut rest) = (Translated::default(), words);
    while let Some(word) = rest.first() {
        let flag = Flag::parse(rest);
        rest =
            &rest[1 + usize::from(flag.as_ref().is_some_and(|flag| flag.value.is_some() && !flag.joined))..];
        match flag {
            Some(flag) if flag.is_overridden(&flags) => translated.ignore(&flag),
            Some(flag) => translated.add(flag, |name| flags.iter().any(|given| given.our_name() == name))?,
            None => translated.push(word),
        }
    }
    Ok(translated)
}

impl Flag {
    /// The flag that `words` begin with, if they do.
    fn parse(words: &[OsString]) -> Option<Self> {
        let word = words[0].to_str()?.strip_prefix("--")?;
        let next = words.get(1).filter(|next| !next.as_encoded_bytes().starts_with(b"--"));
        let (name, value, joined) = match word.split_once('=') {
            Some((name, value)) => (name, Some(value.into()), true),
            None => (word, next.cloned(), false),
        };
        Some(Self { name: name.replace('_', "-"), value, joined })
    }

    /// Whether Trainer would ignore it, given `all` the flags. Scripts often keep such a flag.
    fn is_overridden(&self, all: &[Self]) -> bool {
        let has = |names: &[&str], test: fn(&str) -> bool| {
            all.iter().any(|flag| names.contains(&flag.name.as_str()) && test(&flag.text()))
        };
        match self.name.as_str() {
            "save-steps" => has(&["save-strategy"], |strategy| strategy != "steps"),
            "eval-steps" => has(&["eval-strategy", "evaluation-strategy"], |strategy| strategy != "steps"),
            "num-train-epochs" => has(&["max-steps"], |steps| steps != "-1"),
            "warmup-steps" => self.text() == "0" && has(&["warmup-ratio"], |_| true),
            _ => false,
        }
    }

    fn our_name(&self) -> &str {
        RENAMED.iter().find(|row| row.0 == self.name).map_or(&self.name, |row| row.1)
    }

    /// The value in lower case. A flag without one is true.
    fn text(&self) -> String {
        self.value.as_ref().map_or("true".into(), |value| value.to_string_lossy().to_lowercase())
    }

    /// The value as Trainer reads a switch.
    fn is_on(&self) -> Option<bool> {
        match self.text().as_str() {
            "true" | "yes" | "t" | "y" | "1" => Some(true),
            "false" | "no" | "f" | "n" | "0" => Some(false),
            _ => None,
        }
    }
}

impl Translated {
    /// `has` says whether the command line gives one of our flags, under either name.
    fn add(&mut self, flag: Flag, has: impl Fn(&str) -> bool) -> Result<()> {
        let (name, text) = (flag.name.as_str(), flag.text());
        let is_share = text.parse().is_ok_and(|number: f64| number > 0.0 && number < 1.0);
        match (name, text.as_str()) {
            ("max-steps", "-1") | ("save-strategy" | "eval-strategy" | "evaluation-strategy", "no") => {
                self.ignore(&flag);
            }
            ("report-to", "tensorboard") if has("tensorboard") => {}
            ("use-peft", "true") if has("lora") || has("lora-r") => {}
            ("warmup-steps", _) if is_share => self.push(format!("--warmup-ratio={text}")),
            ("save-steps" | "eval-steps", _) if is_share => {
                refuse!("--{name} {text} is a share of the run; give --{} a number of steps", flag.our_name())
            }
            ("save-strategy", "epoch") => self.push("--save-every=epoch"),
            ("save-strategy", "steps") if has("save-every") => {}
            ("save-strategy", "steps") => self.push(format!("--save-every={DEFAULT_INTERVAL}")),
            ("save-strategy", _) => {
                refuse!(
                    "--{name} {text} is not supported; use --save-every N, --save-every epoch or --keep-best"
                )
            }
            ("eval-strategy" | "evaluation-strategy", "epoch") => self.push("--eval-every=epoch"),
            ("eval-strategy" | "evaluation-strategy", "steps") if has("eval-every") => {}
            ("eval-strategy" | "evaluation-strategy", "steps") => {
                self.push(format!("--eval-every={DEFAULT_INTERVAL}"));
            }
            ("eval-strategy" | "evaluation-strategy", _) => {
                refuse!("--{name} {text} is not supported; use --eval-every N or --eval-every epoch")
            }
            ("resume-from-checkpoint", _) if flag.is_on().is_none() => refuse!(
                "--{name} takes no folder here: --resume goes on from the newest checkpoint in --out, and `zero \
                 import` brings one from DeepSpeed there"
            ),
            _ => return self.add_from_tables(flag),
        }
        Ok(())
    }

    fn add_from_tables(&mut self, flag: Flag) -> Result<()> {
        let (name, text) = (flag.name.as_str(), flag.text());
        if let Some((_, ours)) = SWITCHES.iter().find(|row| row.0 == name) {
            match flag.is_on() {
                Some(true) => self.push(*ours),
                Some(false) => {}
                None => refuse!("--{name} takes True, False or nothing, but is followed by {text}"),
            }
        } else if INERT.contains(&name) {
            self.ignore(&flag);
        } else if let Some((_, harmless, advice)) = LIMITED.iter().find(|row| row.0 == name) {
            if !harmless.contains(&text.as_str()) {
                refuse!("--{name} is not supported as given; {advice}");
            }
            self.ignore(&flag);
        } else {
            let mut word = OsString::from(format!("--{}", flag.our_name()));
            match flag.value {
                Some(value) if flag.joined => {
                    word.extend(["=".as_ref(), value.as_os_str()]);
                    self.push(word);
                }
                value => self.words.extend([word].into_iter().chain(value)),
            }
        }
        Ok(())
    }

    fn ignore(&mut self, flag: &Flag) {
        self.inert.push(format!("--{}", flag.name));
    }

    fn push(&mut self, word: impl Into<OsString>) {
        self.words.push(word.into());
    }
}

#[cfg(test)]
mod tests {
    use clap::Args as _;

    use super::*;
    use crate::train::args::Args;

    fn translated(line: &str) -> Result<String> {
        let words = translate(&line.split(' ').map(OsString::from).collect::<Vec<_>>())?.words;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn names_change_and_values_do_not() {
        for (theirs, ours) in [
            ("--output_dir my_run --learning_rate=1e-3", "--out my_run --lr=1e-3"),
            ("--data a_b c_d --no_shuffle --resume -h", "--data a_b c_d --no-shuffle --resume -h"),
            ("--bf16 True --fp16 False --gradient_checkpointing", "--precision=bf16 --recompute"),
            ("--local_rank=0 --do_train --logging_steps 10 --max_steps -1 --report_to none", ""),
            ("--warmup_steps 0.1 --warmup_steps 1", "--warmup-ratio=0.1 --warmup-steps 1"),
            ("--save_strategy steps --eval_strategy epoch", "--save-every=500 --eval-every=epoch"),
            ("--save_strategy steps --save_steps 7", "--save-every 7"),
            ("--save_steps 7 --save_strategy epoch --eval_steps 7 --eval_strategy no", "--save-every=epoch"),
            (
                "--num_train_epochs 3 --max_steps 9 --warmup_steps 0 --warmup_ratio 0.1",
                "--steps 9 --warmup-ratio 0.1",
            ),
            ("--report_to tensorboard --logging_dir logs", "--tensorboard logs"),
        ] {
            assert_eq!(translated(theirs).unwrap(), ours);
        }
    }

    #[test]
    fn what_cannot_be_done_points_to_ours() {
        for (theirs, advice) in [
            ("--load_best_model_at_end", "--keep-best"),
            ("--report_to wandb", "--tensorboard"),
            ("--resume_from_checkpoint run/checkpoint-5", "zero import"),
            ("--save_steps 0.25", "--save-every"),
            ("--bf16 perhaps", "True, False"),
        ] {
            assert!(translated(theirs).unwrap_err().to_string().contains(advice), "{theirs}");
        }
    }

    #[test]
    fn the_tables_lead_to_our_flags_hide_none_and_are_in_the_manual() {
        let command = Args::augment_args(clap::Command::new("train"));
        let is_ours = |name: &str| command.get_arguments().any(|flag| flag.get_long() == Some(name));
        let switched = SWITCHES.iter().map(|row| row.1[2..].split('=').next().unwrap());
        for ours in RENAMED.iter().map(|row| row.1).chain(switched) {
            assert!(is_ours(ours), "{ours}");
        }
        let manual = include_str!("../../../../docs/trainer.md");
        let renamed = RENAMED.iter().chain(SWITCHES).map(|row| row.0).filter(|name| *name != "eval-on-start");
        for theirs in renamed.chain(INERT.iter().copied()).chain(LIMITED.iter().map(|row| row.0)) {
            assert!(!is_ours(theirs), "{theirs}");
            assert!(manual.contains(&format!("`--{}`", theirs.replace('-', "_"))), "{theirs}");
        }
    }
}
