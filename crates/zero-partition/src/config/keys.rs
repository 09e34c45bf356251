//! Every key of `ds_config.json` that is known here, and what becomes of it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::setting::Kind::{self, Betas, Choice, Flag, Fraction, Number};
use super::setting::Setting;

pub(super) const GLOBAL_BATCH: &str = "train_batch_size";
pub(super) const MICRO_BATCH: &str = "train_micro_batch_size_per_gpu";
pub(super) const ACCUMULATION: &str = "gradient_accumulation_steps";
pub(super) const CLIPPING: &str = "gradient_clipping";
pub(super) const FP16: &str = "fp16.enabled";
pub(super) const LOSS_SCALE: &str = "fp16.loss_scale";
pub(super) const SCALE_POWER: &str = "fp16.initial_scale_power";
pub(super) const SCALE_WINDOW: &str = "fp16.loss_scale_window";
pub(super) const HYSTERESIS: &str = "fp16.hysteresis";
pub(super) const CONSECUTIVE: &str = "fp16.consecutive_hysteresis";
pub(super) const MIN_SCALE: &str = "fp16.min_loss_scale";
pub(super) const BF16: &str = "bf16.enabled";
pub(super) const STAGE: &str = "zero_optimization.stage";
pub(super) const REDUCE_BUCKET: &str = "zero_optimization.reduce_bucket_size";
pub(super) const ALLGATHER_BUCKET: &str = "zero_optimization.allgather_bucket_size";
pub(super) const PREFETCH: &str = "zero_optimization.prefetch_bucket_size";
pub(super) const PARAM_PERSISTENCE: &str = "zero_optimization.param_persistence_threshold";
pub(super) const MODEL_PERSISTENCE: &str = "zero_optimization.model_persistence_threshold";
pub(super) const MAX_LIVE: &str = "zero_optimization.max_live_parameters";
pub(super) const MAX_REUSE: &str = "zero_optimization.max_reuse_distance";
pub(super) const QUANTIZED_WEIGHTS: &str = "zero_optimization.zero_quantized_weights";
pub(super) const QUANTIZED_FROZEN: &str = "zero_optimization.zero_quantized_nontrainable_weights";
pub(super) const QUANTIZED_GRADIENTS: &str = "zero_optimization.zero_quantized_gradients";
pub(super) const HPZ: &str = "zero_optimization.zero_hpz_partition_size";
/// The `device`, `nvme_path` and `buffer_count` of an offload section.
pub(super) type OffloadKeys = [&'static str; 3];
pub(super) const OFFLOAD_PARAM: OffloadKeys = [
    "zero_optimization.offload_param.device",
    "zero_optimization.offload_param.nvme_path",
    "zero_optimization.offload_param.buffer_count",
];
pub(super) const OFFLOAD_OPTIMIZER: OffloadKeys = [
    "zero_optimization.offload_optimizer.device",
    "zero_optimization.offload_optimizer.nvme_path",
    "zero_optimization.offload_optimizer.buffer_count",
];
pub(super) const OPTIMIZER: &str = "optimizer.type";
/// Stands for the name of any optimizer that is not built in.
pub(super) const OTHER_OPTIMIZER: &str = "the program's own optimizer";
pub(super) const MUON_LR: &str = "optimizer.params.muon_lr";
pub(super) const ADAM_LR: &str = "optimizer.params.adam_lr";
pub(super) const LR: &str = "optimizer.params.lr";
pub(super) const BETAS: &str = "optimizer.params.betas";
pub(super) const EPS: &str = "optimizer.params.eps";
pub(super) const WEIGHT_DECAY: &str = "optimizer.params.weight_decay";
pub(super) const ADAM_W_MODE: &str = "optimizer.params.adam_w_mode";
pub(super) const BIAS_CORRECTION: &str = "optimizer.params.bias_correction";
pub(super) const TORCH_ADAM: &str = "optimizer.params.torch_adam";
pub(super) const MOMENTUM: &str = "optimizer.params.momentum";
pub(super) const DAMPENING: &str = "optimizer.params.dampening";
pub(super) const NESTEROV: &str = "optimizer.params.nesterov";
pub(super) const SCHEDULER: &str = "scheduler.type";
pub(super) const WARMUP_STEPS: &str = "scheduler.params.warmup_num_steps";
pub(super) const WARMUP_TYPE: &str = "scheduler.params.warmup_type";
pub(super) const MIN_LR: &str = "scheduler.params.warmup_min_lr";
pub(super) const MAX_LR: &str = "scheduler.params.warmup_max_lr";
pub(super) const TOTAL_STEPS: &str = "scheduler.params.total_num_steps";
pub(super) const MIN_RATIO: &str = "scheduler.params.warmup_min_ratio";
pub(super) const COS_MIN_RATIO: &str = "scheduler.params.cos_min_ratio";
pub(super) const CYCLE_MIN_LR: &str = "scheduler.params.cycle_min_lr";
pub(super) const CYCLE_MAX_LR: &str = "scheduler.params.cycle_max_lr";
pub(super) const CYCLE_FIRST_STEPS: &str = "scheduler.params.cycle_first_step_size";
pub(super) const CYCLE_SECOND_STEPS: &str = "scheduler.params.cycle_second_step_size";
pub(super) const CYCLE_FIRST_STAIRS: &str = "scheduler.params.cycle_first_stair_count";
pub(super) const CYCLE_SECOND_STAIRS: &str = "scheduler.params.cycle_second_stair_count";
pub(super) const DECAY_STEPS: &str = "scheduler.params.decay_step_size";
pub(super) const DECAY_LR_RATE: &str = "scheduler.params.decay_lr_rate";
pub(super) const CYCLE_MOMENTUM: &str = "scheduler.params.cycle_momentum";
pub(super) const CYCLE_MIN_MOM: &str = "scheduler.params.cycle_min_mom";
pub(super) const CYCLE_MAX_MOM: &str = "scheduler.params.cycle_max_mom";
pub(super) const DECAY_MOM_RATE: &str = "scheduler.params.decay_mom_rate";
pub(super) const RANGE_MIN_LR: &str = "scheduler.params.lr_range_test_min_lr";
pub(super) const RANGE_STEP_SIZE: &str = "scheduler.params.lr_range_test_step_size";
pub(super) const RANGE_STEP_RATE: &str = "scheduler.params.lr_range_test_step_rate";
pub(super) const RANGE_STAIRCASE: &str = "scheduler.params.lr_range_test_staircase";
/// The keys in which schedulers state the optimizer's rate once more.
pub(super) const SCHEDULED_LRS: [&str; 3] = [MAX_LR, CYCLE_MAX_LR, RANGE_MIN_LR];
pub(super) const SEQUENCE_RANKS: &str = "sequence_parallel_size";
pub(super) const STAGES: &str = "pipeline.stages";
pub(super) const CHECKPOINT_INTERVAL: &str = "pipeline.activation_checkpoint_interval";
/// The `enabled`, `output_path` and `job_name` of a monitor's section.
pub(super) type MonitorKeys = [&'static str; 3];
pub(super) const TENSORBOARD: MonitorKeys =
    ["tensorboard.enabled", "tensorboard.output_path", "tensorboard.job_name"];
pub(super) const CSV_MONITOR: MonitorKeys =
    ["csv_monitor.enabled", "csv_monitor.output_path", "csv_monitor.job_name"];

const SIZE: Kind = Kind::Count(0, usize::MAX);
const POSITIVE: Kind = Kind::Count(1, usize::MAX);
/// Bounded so that the product of two of them and a rank count cannot overflow.
const BATCH: Kind = Kind::Count(1, 1 << 24);
/// DeepSpeed's, and then those of transformers, which its Trainer uses when the config names none.
const SCHEDULERS: &[&str] = &[
    "WarmupLR",
    "WarmupDecayLR",
    "WarmupCosineLR",
    "OneCycle",
    "LRRangeTest",
    "linear",
    "cosine",
    "constant_with_warmup",
];
const TIER: Kind = Choice(&["none", "cpu", "nvme"]);
/// Each is a thread too.
const BUFFERS: Kind = Kind::Count(1, 256);

/// The keys that take effect: name, accepted values, and DeepSpeed's default.
pub(super) const HONOURED: &[(&str, Kind, Option<Setting>)] = &[
    (GLOBAL_BATCH, BATCH, None),
    (MICRO_BATCH, BATCH, None),
    (ACCUMULATION, BATCH, None),
    (CLIPPING, Number, Some(Setting::Number(1.0))),
    (FP16, Flag, Some(Setting::Flag(false))),
    (LOSS_SCALE, Number, Some(Setting::Number(0.0))),
    (SCALE_POWER, Kind::Count(0, 127), Some(Setting::Count(16))),
    (SCALE_WINDOW, SIZE, Some(Setting::Count(1000))),
    (HYSTERESIS, SIZE, Some(Setting::Count(2))),
    (CONSECUTIVE, Flag, Some(Setting::Flag(false))),
    (MIN_SCALE, SIZE, Some(Setting::Count(1))),
    (BF16, Flag, Some(Setting::Flag(false))),
    (STAGE, Kind::Count(0, 3), Some(Setting::Count(0))),
    (REDUCE_BUCKET, POSITIVE, Some(Setting::Count(500_000_000))),
    (ALLGATHER_BUCKET, SIZE, Some(Setting::Count(500_000_000))),
    (PREFETCH, SIZE, Some(Setting::Count(50_000_000))),
    (PARAM_PERSISTENCE, SIZE, Some(Setting::Count(100_000))),
    (MODEL_PERSISTENCE, SIZE, Some(Setting::Count(isize::MAX as usize))),
    (MAX_LIVE, SIZE, Some(Setting::Count(1_000_000_000))),
    (MAX_REUSE, SIZE, Some(Setting::Count(1_000_000_000))),
    (QUANTIZED_WEIGHTS, Flag, Some(Setting::Flag(false))),
    (QUANTIZED_FROZEN, Flag, Some(Setting::Flag(false))),
    (QUANTIZED_GRADIENTS, Flag, Some(Setting::Flag(false))),
    (HPZ, SIZE, Some(Setting::Count(1))),
    (OFFLOAD_PARAM[0], TIER, Some(Setting::Word("none"))),
    (OFFLOAD_PARAM[1], Kind::Text, None),
    (OFFLOAD_PARAM[2], BUFFERS, Some(Setting::Count(5))),
    (OFFLOAD_OPTIMIZER[0], TIER, Some(Setting::Word("none"))),
    (OFFLOAD_OPTIMIZER[1], Kind::Text, None),
    (OFFLOAD_OPTIMIZER[2], BUFFERS, Some(Setting::Count(4))),
    (OPTIMIZER, Choice(&["Adam", "AdamW", "SGD", "Lion", "Muon"]), Some(Setting::Word("AdamW"))),
    (LR, Number, Some(Setting::Number(1e-3))),
    (MUON_LR, Number, None),
    (ADAM_LR, Number, None),
    (BETAS, Betas, Some(Setting::Pair(0.9, 0.999))),
    (EPS, Number, Some(Setting::Number(1e-8))),
    (WEIGHT_DECAY, Number, Some(Setting::Number(0.0))),
    (ADAM_W_MODE, Flag, Some(Setting::Flag(true))),
    (BIAS_CORRECTION, Flag, Some(Setting::Flag(true))),
    (TORCH_ADAM, Flag, Some(Setting::Flag(false))),
    (MOMENTUM, Number, Some(Setting::Number(0.0))),
    (DAMPENING, Number, Some(Setting::Number(0.0))),
    (NESTEROV, Flag, Some(Setting::Flag(false))),
    (SCHEDULER, Choice(SCHEDULERS), None),
    (WARMUP_STEPS, SIZE, Some(Setting::Count(1000))),
    (WARMUP_TYPE, Choice(&["log", "linear"]), Some(Setting::Word("log"))),
    (MIN_LR, Number, Some(Setting::Number(0.0))),
    (MAX_LR, Number, None),
    (TOTAL_STEPS, SIZE, None),
    (MIN_RATIO, Number, Some(Setting::Number(0.0))),
    (COS_MIN_RATIO, Number, Some(Setting::Number(1e-4))),
    (CYCLE_MIN_LR, Number, None),
    (CYCLE_MAX_LR, Number, None),
    (CYCLE_FIRST_STEPS, POSITIVE, Some(Setting::Count(2000))),
    (CYCLE_SECOND_STEPS, SIZE, None),
    (CYCLE_FIRST_STAIRS, SIZE, Some(Setting::Count(0))),
    (CYCLE_SECOND_STAIRS, SIZE, None),
    (DECAY_STEPS, SIZE, Some(Setting::Count(0))),
    (DECAY_LR_RATE, Number, Some(Setting::Number(0.0))),
    (CYCLE_MOMENTUM, Flag, Some(Setting::Flag(true))),
    (CYCLE_MIN_MOM, Fraction, Some(Setting::Number(0.8))),
    (CYCLE_MAX_MOM, Fraction, Some(Setting::Number(0.9))),
    (DECAY_MOM_RATE, Number, Some(Setting::Number(0.0))),
    (RANGE_MIN_LR, Number, Some(Setting::Number(1e-3))),
    (RANGE_STEP_SIZE, POSITIVE, Some(Setting::Count(2000))),
    (RANGE_STEP_RATE, Number, Some(Setting::Number(1.0))),
    (RANGE_STAIRCASE, Flag, Some(Setting::Flag(false))),
    (SEQUENCE_RANKS, SIZE, None),
    (STAGES, POSITIVE, None),
    (CHECKPOINT_INTERVAL, SIZE, Some(Setting::Count(0))),
    (TENSORBOARD[0], Flag, None),
    (TENSORBOARD[1], Kind::Text, None),
    (TENSORBOARD[2], Kind::Text, None),
    (CSV_MONITOR[0], Flag, None),
    (CSV_MONITOR[1], Kind::Text, None),
    (CSV_MONITOR[2], Kind::Text, None),
];

/// What OneCycle does to the betas, which SGD lacks.
pub(super) const CYCLED_BETAS: [&str; 4] = [CYCLE_MOMENTUM, CYCLE_MIN_MOM, CYCLE_MAX_MOM, DECAY_MOM_RATE];

/// The parameters that each optimizer and scheduler reads.
pub(super) const PARAMS: &[(&str, &[&str])] = &[
    ("Adam", &[LR, BETAS, EPS, WEIGHT_DECAY, BIAS_CORRECTION, TORCH_ADAM, ADAM_W_MODE]),
    ("AdamW", &[LR, BETAS, EPS, WEIGHT_DECAY, BIAS_CORRECTION, TORCH_ADAM]),
    ("SGD", &[LR, WEIGHT_DECAY, MOMENTUM, DAMPENING, NESTEROV]),
    ("Lion", &[LR, BETAS, WEIGHT_DECAY]),
    ("Muon", &[LR, MUON_LR, ADAM_LR, MOMENTUM, BETAS, EPS, WEIGHT_DECAY, ADAM_W_MODE]),
    (OTHER_OPTIMIZER, &[LR, WEIGHT_DECAY]),
    ("WarmupLR", &[WARMUP_STEPS, WARMUP_TYPE, MIN_LR, MAX_LR]),
    ("WarmupDecayLR", &[WARMUP_STEPS, WARMUP_TYPE, MIN_LR, MAX_LR, TOTAL_STEPS]),
    ("WarmupCosineLR", &[WARMUP_STEPS, WARMUP_TYPE, MIN_RATIO, COS_MIN_RATIO, TOTAL_STEPS]),
    (
        "OneCycle",
        &[
            CYCLE_MIN_LR,
            CYCLE_MAX_LR,
            CYCLE_FIRST_STEPS,
            CYCLE_SECOND_STEPS,
            CYCLE_FIRST_STAIRS,
            CYCLE_SECOND_STAIRS,
            DECAY_STEPS,
            DECAY_LR_RATE,
            CYCLE_MOMENTUM,
            CYCLE_MIN_MOM,
            CYCLE_MAX_MOM,
            DECAY_MOM_RATE,
        ],
    ),
    ("LRRangeTest", &[RANGE_MIN_LR, RANGE_STEP_SIZE, RANGE_STEP_RATE, RANGE_STAIRCASE]),
    ("linear", &[WARMUP_STEPS, TOTAL_STEPS]),
    ("cosine", &[WARMUP_STEPS, TOTAL_STEPS]),
    ("constant_with_warmup", &[WARMUP_STEPS]),
];

/// Optimizers that are not implemented, after the one that comes nearest.
pub(super) const ALTERNATIVES: &[(&str, &str)] = &[
    ("AdamW", "Lamb OneBitLamb MuAdamW Adafactor"),
    ("Adam", "OneBitAdam ZeroOneAdam MuAdam Adagrad Adadelta Adamax NAdam RAdam RMSprop"),
    ("SGD", "MuSGD ASGD"),
];

/// Other spellings of a key or section.
pub(super) const ALIASES: &[(&str, &str)] = &[
    ("bfloat16", "bf16"),
    ("zero_optimization.stage3_prefetch_bucket_size", PREFETCH),
    ("zero_optimization.stage3_param_persistence_threshold", PARAM_PERSISTENCE),
    ("zero_optimization.stage3_model_persistence_threshold", MODEL_PERSISTENCE),
    ("zero_optimization.stage3_max_live_parameters", MAX_LIVE),
    ("zero_optimization.stage3_max_reuse_distance", MAX_REUSE),
    ("zero_optimization.stage3_gather_16bit_weights_on_model_save", GATHER_ON_SAVE),
    ("zero_optimization.stage3_gather_fp16_weights_on_model_save", GATHER_ON_SAVE),
    (
        "zero_optimization.stage3_module_granularity_threshold",
        "zero_optimization.module_granularity_threshold",
    ),
    (
        "zero_optimization.stage3_use_all_reduce_for_fetch_params",
        "zero_optimization.use_all_reduce_for_fetch_params",
    ),
    ("zero_optimization.stage3_allgather_sequential", "zero_optimization.allgather_sequential"),
    ("zero_optimization.cpu_offload", "zero_optimization.offload_optimizer"),
    ("zero_optimization.cpu_offload_param", "zero_optimization.offload_param"),
    ("zero_optimization.cpu_offload_params", "zero_optimization.offload_param"),
];
const GATHER_ON_SAVE: &str = "zero_optimization.gather_16bit_weights_on_model_save";

/// The name under which DeepSpeed's manual lists `key`.
pub(super) fn documented_name(key: &'static str) -> &'static str {
    ALIASES.iter().find(|row| row.1 == key && row.0.contains(".stage3_")).map_or(key, |row| row.0)
}

/// What becomes of a key that does not take effect.
#[derive(Clone, Copy, Debug)]
pub(super) enum Handling {
    /// Whatever it holds, ignoring it changes nothing that is trained.
    Noted(&'static str),
    /// Refused when switched on: true, above this number, or a section that is not disabled. A limit of 1 is
    /// a number of ranks, and also holds for the sizes in a section.
    RefusedAbove(i8, &'static str),
    /// Refused unless it is this word, in any letter case.
    RefusedUnless(&'static str, &'static str),
}

/// The keys that do not take effect: section, names separated by spaces, and how they are handled.
pub(super) const UNHONOURED: &[(&str, &str, Handling)] = &[
    (
        "zero_optimization",
        "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions \
         overlap_comm compute_grad_norm sub_group_size module_granularity_threshold \
         use_all_reduce_for_fetch_params allgather_sequential ignore_unused_parameters legacy_stage1 \
         round_robin_gradients parameter_alignment memory_efficient_linear \
         override_module_apply log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory \
         leaf_module",
        INTERNALS,
    ),
    (
        "",
        "prescale_gradients gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer \
         disable_allgather sparse_gradients graph_harvesting compile disable_python_gc datastates \
         use_data_before_expert_parallelism seq_parallel_communication_data_type",
        INTERNALS,
    ),
    (
        "tensor_parallel",
        "dtype tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend partition_config preset_model \
         keep_module_on_host",
        NOT_SPLIT,
    ),
    ("tensor_parallel.tp", "tp_grain_size", NOT_SPLIT),
    ("bf16", "immediate_grad_update check_grad_overflow", INTERNALS),
    ("optimizer", "legacy_fusion", INTERNALS),
    (
        "optimizer.params",
        "set_grad_none fused foreach capturable use_triton fp32_optimizer_states",
        INTERNALS,
    ),
    (
        "optimizer.params",
        "ns_method",
        Handling::Noted("Muon always runs the standard iteration, which `gram` only rearranges"),
    ),
    ("pipeline", "pipe_partitioned grad_partitioned use_reentrant", INTERNALS),
    (
        "pipeline",
        "partition seed_layers",
        Handling::Noted("the program that builds the pipeline decides this"),
    ),
    (
        "",
        "dataloader_drop_last managed_gradient_accumulation",
        Handling::Noted("the program that feeds the engine decides this"),
    ),
    (
        "",
        "activation_checkpointing",
        Handling::Noted(
            "whole units are recomputed when `pipeline.activation_checkpoint_interval` is above 0",
        ),
    ),
    ("zero_optimization", "cpu_offload_use_pin_memory", OFFLOAD),
    ("zero_optimization.offload_param", "pin_memory buffer_size max_in_cpu", OFFLOAD),
    (
        "zero_optimization.offload_optimizer",
        "pin_memory pipeline_read pipeline_write fast_init ratio super_offload cpuadam_cores_perc",
        OFFLOAD,
    ),
    ("", "aio", OFFLOAD),
    (
        "zero_optimization",
        "gather_16bit_weights_on_model_save load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint",
        SAVING,
    ),
    ("", "checkpoint nebula", SAVING),
    ("", "communication_data_type fp32_allreduce", TRAFFIC),
    ("data_types", "grad_accum_dtype", PRECISION),
    (
        "data_types",
        "param_dtype buffer_dtype keep_in_fp32_modules",
        Handling::Noted("a parameter has the dtype it is declared with, or else that of `fp16` or `bf16`"),
    ),
    ("fp16", "fp16_master_weights_and_grads", PRECISION),
    ("bf16", "bf16_master_weights_and_grads bf16_optimizer_states", PRECISION),
    (
        "",
        "torch_autocast",
        Handling::Noted("met or exceeded: layers compute in the `fp16` or `bf16` dtype, else in fp32"),
    ),
    ("fp16", "auto_cast", Handling::Noted("floating inputs are always cast to the compute dtype")),
    (
        "",
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger wandb comet \
         timers log_level",
        Handling::Noted("the only monitors are `tensorboard` and `csv_monitor`"),
    ),
    ("", "amp", Handling::RefusedAbove(0, "use `fp16` or `bf16`")),
    ("tensor_parallel", "autotp_size tp_size", SPLIT_LAYERS),
    ("tensor_parallel.tp", "tp_size", SPLIT_LAYERS),
    (
        "",
        "expert_parallel",
        Handling::RefusedAbove(1, "experts are sharded like other weights; use ZeRO stage 3"),
    ),
    (
        "",
        "gradient_allreduce_op",
        Handling::RefusedUnless("mean", "gradients are always averaged; remove the key"),
    ),
    (
        "zero_optimization",
        "zeropp_loco_param",
        Handling::RefusedAbove(0, "quantised gradients have no error feedback; remove the key"),
    ),
    ("zero_optimization", "mics_shard_size", Handling::RefusedAbove(1, USE_HYBRID)),
    ("zero_optimization", "mics_hierarchical_params_gather", Handling::RefusedAbove(0, USE_HYBRID)),
    ("zero_optimization", "zenflow", UNIMPLEMENTED),
    ("optimizer.params", "amsgrad maximize per_head_muon", UNIMPLEMENTED),
    ("optimizer.params", "max_grad_norm", Handling::RefusedAbove(0, "use `gradient_clipping`")),
    (
        "scheduler.params",
        "last_batch_iteration",
        Handling::RefusedAbove(-1, "a checkpoint holds the place in the schedule; remove the key"),
    ),
    (
        "",
        "compression_training curriculum_learning data_efficiency eigenvalue elasticity progressive_layer_drop \
         quantize_training sparse_attention weight_quantization hybrid_engine autotuning",
        UNIMPLEMENTED,
    ),
];

const INTERNALS: Handling = Handling::Noted("it tunes DeepSpeed's own implementation");
const OFFLOAD: Handling =
    Handling::Noted("offload always moves everything, pins host memory, reads ahead and writes behind");
const SAVING: Handling = Handling::Noted("weights are always saved whole, one at a time");
const PRECISION: Handling =
    Handling::Noted("met or exceeded: gradient sums, master weights and optimizer state are fp32");
const TRAFFIC: Handling =
    Handling::Noted("met or exceeded: gradients travel unrounded and are summed in fp32");
const SPLIT_LAYERS: Handling =
    Handling::RefusedAbove(1, "layers are not split over ranks; use ZeRO stage 3 or pipeline stages");
const USE_HYBRID: &str = "remove the key and use hybrid sharding";
const NOT_SPLIT: Handling = Handling::Noted("layers are not split over ranks");
const UNIMPLEMENTED: Handling = Handling::RefusedAbove(0, "it would change what is trained; remove the key");

/// [`UNHONOURED`], by path.
pub(super) fn unhonoured() -> &'static BTreeMap<String, Handling> {
    static TABLE: LazyLock<BTreeMap<String, Handling>> = LazyLock::new(|| {
        let rows = UNHONOURED.iter();
        rows.flat_map(|&(section, names, handling)| {
            names.split_whitespace().map(move |name| (join(section, name), handling))
        })
        .collect()
    });
    &TABLE
}

pub(super) fn join(section: &str, key: &str) -> String {
    if section.is_empty() { key.to_owned() } else { format!("{section}.{key}") }
}
