//! What one Llama block costs a GPU, forward and backward, as the engine runs it.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use candle_core::DType;
use serde_json::json;
use zero_candle::compute_device;
use zero_models::{LlamaConfig, Lora, Sample, micro_batch};
use zero_partition::comm::CudaOptions;
use zero_partition::{Config, Setup};
use zero_simulator::{Counts, Simulator};

use crate::conv_pipe::spy::{Event, Spy};
use crate::job;
use crate::support::{Scratch, edit_json};

#[derive(Clone, Copy, Debug)]
struct Block {
    tokens: u64,
    hidden: u64,
    heads: u64,
    kv_heads: u64,
    head_dim: u64,
    inner: u64,
    /// The adapters' rank and dropout, on all seven linears. Without them every weight trains.
    lora: Option<(u64, f64)>,
}

/// Its key heads fill the simulated GPU, as those of the large block fill a real one, so attention does not split them.
const SMALL: Block =
    Block { tokens: 21, hidden: 24, heads: 8, kv_heads: 4, head_dim: 64, inner: 40, lora: None };
/// Long enough for every sum over tokens to take its second launch, as it does at any greater length.
const LONG: Block = Block { tokens: 131, hidden: 16, heads: 1, kv_heads: 1, ..SMALL };
const LLAMA_3_8B: Block =
    Block { tokens: 4096, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, inner: 14336, lora: None };

impl Block {
    /// The bytes that are read and written in bf16, each counted once a launch.
    fn bytes(self) -> u64 {
        let Self { tokens, hidden, heads, inner, .. } = self;
        let (queries, keys) = (heads * self.head_dim, self.kv_heads * self.head_dim);
        // One pass over a matrix with a row for each token.
        let pass = |width: u64| 2 * tokens * width;
        // A sum over tokens goes through fp32 sums of bands, if there are several.
        let bands =
            |rows: u64, width: u64| if tokens > rows { 2 * 4 * tokens.div_ceil(rows) * width } else { 0 };

        let linear = |(inputs, outputs): (u64, u64)| {
            let product = pass(inputs + outputs) + 2 * inputs * outputs;
            let Some((rank, _)) = self.lora else { return 3 * product };
            let (narrow, factors) = (4 * tokens * rank.next_multiple_of(8), 4 * rank * (inputs + outputs));
            // Each way: transpose `b`, project, expand four ranks at a time, and add the base product to that.
            let expanded = 4 * tokens * rank.next_multiple_of(4);
            let low_rank = 8 * rank * outputs + pass(inputs + outputs) + factors + narrow + expanded;
            let gradients = pass(inputs + outputs) + 2 * narrow + factors;
            let banded = bands(tokens.div_ceil(64).max(128), rank * (inputs + outputs));
            2 * (product + low_rank) + pass(inputs + outputs) + gradients + banded
        };
        let attention = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)];
        let linears =
            attention.into_iter().chain([(hidden, inner), (hidden, inner), (inner, hidden)]).map(linear);

        let norm_weight =
            pass(2 * hidden) + 2 * 8 * tokens + 2 * hidden + bands(tokens.div_ceil(512).max(64), hidden);
        let norm = pass(5 * hidden) + 2 * 2 * hidden + if self.lora.is_none() { norm_weight } else { 0 };
        let rope = 2 * 2 * pass(queries + keys);
        // Forward, the queries' gradient, and the keys' and values'. Each query has an fp32 log-sum-exp, which all
        // three touch, and a dot product that the second leaves for the third.
        let flash =
            pass(2 * queries + 2 * keys) + pass(4 * queries + 2 * keys) + pass(2 * queries + 4 * keys);
        let statistics = 4 * (3 + 2) * tokens * heads;
        let swiglu = pass((3 + 5) * inner);
        // Two residuals, five sums of gradients that meet, and the copy that is the next unit's input.
        let sums = pass((7 * 3 + 2) * hidden);
        linears.sum::<u64>() + 2 * norm + rope + flash + statistics + swiglu + sums
    }

    /// Checks the launches, uploads and waits of the second of two blocks, whose input needs a gradient under LoRA
    /// too, and returns its bytes.
    fn measure(self, family: &str) -> Result<u64> {
        let folder = Scratch::new();
        let model = folder.copy("model");
        let shape = json!({
            "hidden_size": self.hidden, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim, "intermediate_size": self.inner, "num_hidden_layers": 2,
            "model_type": family.to_lowercase(), "architectures": [format!("{family}ForCausalLM")],
            "max_position_embeddings": 256,
        });
        edit_json(&model.join("config.json"), shape);
        let lora = self.lora.map(|(rank, p)| {
            Lora::new((rank as usize).try_into().unwrap()).dropout(p)?.targets(&["all-linear"])
        });
        let (shape, lora) = (LlamaConfig::read(&model)?, lora.transpose()?);
        let config = Config::from_json(json!({
            "train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        }))?;
        let costs = job().threads(1, |host| {
            let comm = host.on_cuda(&CudaOptions::new())?;
            let device = compute_device(comm.device())?;
            let marks = Rc::new(RefCell::new(Vec::new()));
            let noted = Rc::clone(&marks);
            let spy = Spy::new(shape.chain(lora.as_ref(), DType::BF16, &device)?, move |event| {
                if !matches!(event, Event::Import(_)) {
                    noted.borrow_mut().push(Counts::now());
                }
            });
            let sample = Sample::new((0..=self.tokens as i64).collect(), None, shape.vocab_size())?;
            Setup::new(&comm, &config).engine(spy)?.train_batch(&[micro_batch(&[sample], &device)?])?;
            // The embedding, two blocks and the head go forward, and then the head goes backward first.
            let marks = marks.borrow();
            anyhow::Ok([2, 5].map(|pass| marks[2 * pass + 1].since(marks[2 * pass])))
        })?;
        let total = |of: fn(Counts) -> u64| costs[0].into_iter().map(of).sum::<u64>();
        let launches = total(|cost| cost.launches);
        println!("{family} {self:?}: {launches} launches, {:?}", costs[0]);
        assert!(launches <= if self.lora.is_some() { 130 } else { 60 });
        assert_eq!([total(|cost| cost.pageable_uploads), total(|cost| cost.host_waits)], [0, 0]);
        // The only copy is the one that makes the output the next unit's input.
        assert_eq!(total(|cost| cost.copies), 1);
        Ok(total(|cost| cost.bytes_moved()))
    }
}

#[test]
fn a_block_takes_few_launches_no_upload_no_wait_and_the_formulas_bytes() {
    Simulator::new().run(|| {
        for block in [
            SMALL,
            LONG,
            Block { lora: Some((3, 0.0)), head_dim: 128, ..SMALL },
            Block { lora: Some((8, 0.0)), ..LONG },
            Block { lora: Some((16, 0.1)), ..LONG },
        ] {
            assert_eq!(block.measure("Llama").unwrap(), block.bytes(), "{block:?}");
        }
    });
}

#[test]
fn biases_and_norms_of_heads_keep_within_the_launches() {
    Simulator::new().run(|| {
        for (family, lora) in [("Qwen2", None), ("Qwen3", None), ("Qwen3", Some((8, 0.1)))] {
            Block { lora, ..LONG }.measure(family).unwrap();
        }
    });
}

#[test]
fn a_block_of_llama_3_8b_at_4096_tokens_moves_few_bytes() {
    let [full, lora] = [None, Some((16, 0.1))].map(|lora| Block { lora, ..LLAMA_3_8B }.bytes());
    println!("{full} bytes, and {lora} with LoRA");
    assert!(full <= 8_000_000_000 && lora <= 12_000_000_000);
}
