//! Encoded parameters against bitsandbytes and transformers, on any layout, and ZeRO++'s gathers.

use std::cell::RefCell;

use anyhow::Result;
use serde_json::json;
use zero_partition::device::SliceMut;
use zero_partition::*;

use crate::engine::train;
use crate::job;
use crate::offload::offloads;
use crate::toy::config;

const RECORDED: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/quantised/weights.safetensors");
const ODD: [usize; 2] = [129, 131];
const EVEN: [usize; 2] = [24, 48];
const FIRST: ParamId = ParamId::new(0);

fn frozen(name: &str, shape: [usize; 2]) -> ParamSpec {
    ParamSpec::new(name, shape, DType::BF16).init(Init::Normal { mean: 0.0, std: 0.1 }).frozen()
}

fn fp8(scales: Scales) -> Encoding {
    Encoding::new(Code::Fp8, scales)
}

/// A tensor of the recorded file, byte for byte.
fn raw(name: &str) -> Vec<u8> {
    let file = std::fs::read(RECORDED).unwrap();
    safetensors::SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().to_vec()
}

fn bytes(pending: Pending<Vec<Buffer>>) -> Result<Vec<Vec<u8>>> {
    pending.wait()?.iter().map(|whole| Ok(whole.host()?.bytes().to_vec())).collect()
}

#[test]
fn our_codes_and_scales_are_those_of_bitsandbytes_and_transformers() -> Result<()> {
    let (files, config) = (Safetensors::open([RECORDED])?, Config::default());
    // With the number of the recorded scale that each element has.
    type Case = (&'static str, &'static str, [usize; 2], Encoding, fn(usize) -> usize);
    let cases: [Case; 5] = [
        ("single", "odd", ODD, Encoding::NF4, |at| at / 64),
        ("disguised", "even", EVEN, Encoding::NF4, |at| at / 64),
        ("tensor", "even", EVEN, fp8(Scales::Tensor), |_| 0),
        ("rows", "even", EVEN, fp8(Scales::Rows), |at| at / 48),
        ("tiles", "even", EVEN, fp8(Scales::Tiles(8, 16)), |at| at / (8 * 48) * 3 + at % 48 / 16),
    ];
    for (name, original, shape, encoding, scale_of) in cases {
        let (spec, is_nf4) = (frozen(name, shape).encoded(encoding), encoding == Encoding::NF4);
        assert_eq!(
            files.quantised(name)?,
            Some(ParamSpec::new(name, shape, DType::F32).frozen().encoded(encoding))
        );
        let values = |spec: &ParamSpec, start, out: SliceMut<'_>| files.fill_from(original, spec, start, out);
        let (codes, codec) = (raw(name), spec.codec().unwrap());
        let scales = raw(&format!("{name}{}", if is_nf4 { ".absmax" } else { "_scale_inv" }));
        for ranks in [1, 2, 5] {
            job().threads(ranks, |comm| {
                let ours = Setup::new(&comm, &config).weights(&values).partition(vec![spec.clone()])?;
                let blocks = bytes(ours.allgather_encoded(&[FIRST])?)?.remove(0);
                for at in 0..spec.numel() {
                    let code = if is_nf4 { codes[at / 2] >> (4 - at % 2 * 4) & 15 } else { codes[at] };
                    assert_eq!(codec.code_at(&blocks, at), code, "{name}: code {at}");
                    let scale = codec.scale(&blocks, codec.block_of(at)).to_le_bytes();
                    assert_eq!(scale, scales[4 * scale_of(at)..][..4], "{name}: scale of {at}");
                }
                let theirs = Setup::new(&comm, &config).weights(&files).partition(vec![spec.clone()])?;
                assert!(bytes(theirs.allgather_encoded(&[FIRST])?)? == [blocks], "{name} on {ranks}");
                anyhow::Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn quantised_files_give_their_own_values_with_or_without_an_encoding() -> Result<()> {
    let (files, config) = (Safetensors::open([RECORDED])?, Config::default());
    for name in ["single", "double", "disguised", "tensor", "rows", "tiles"] {
        let encoded = files.quantised(name)?.unwrap().with_dtype(DType::BF16);
        let want = raw(&format!("decoded.{name}"));
        for spec in [ParamSpec::new(name, encoded.shape(), DType::BF16), encoded] {
            job().threads(3, |comm| {
                let partition = Setup::new(&comm, &config).weights(&files).partition(vec![spec.clone()])?;
                assert!(bytes(partition.allgather_params_coalesced(&[FIRST])?)?[0] == want, "{spec:?}");
                anyhow::Ok(())
            })?;
        }
    }
    Ok(())
}

/// Every kind of scale, cut by ranks and by pieces, and one tensor with fewer blocks than ranks.
fn assorted() -> Vec<ParamSpec> {
    vec![
        frozen("pieces", [301, 1801]).init(Init::Uniform { low: -1.0, high: 1.0 }).encoded(Encoding::FP8),
        frozen("nf4", [33, 67]).encoded(Encoding::NF4),
        frozen("tensor", [33, 167]).with_dtype(DType::F32).encoded(fp8(Scales::Tensor)),
        frozen("rows", [7, 31]).with_dtype(DType::F16).encoded(Encoding::new(Code::Int8, Scales::Rows)),
        frozen("tiny", [1, 3]).encoded(Encoding::INT8),
        frozen("empty", [0, 5]).encoded(Encoding::FP8),
    ]
}

#[test]
fn ranks_quantise_their_own_ranges_to_the_same_bits_on_any_layout_and_after_a_resume() -> Result<()> {
    let (specs, folder) = (assorted(), tempfile::tempdir()?);
    let ids: Vec<_> = (0..specs.len()).map(ParamId::new).collect();
    let seen = |spec: &ParamSpec| {
        let mut values = Device::host().zeros(spec.dtype(), spec.numel())?;
        spec.fill_decoded(&Initialiser::new(0), 0, values.host_mut()?)?;
        anyhow::Ok(values.host()?.bytes().to_vec())
    };
    let want = specs.iter().map(seen).collect::<Result<Vec<_>>>()?;
    let (plain, offloaded) = (config(json!({})), config(offloads(folder.path())[0].clone()));
    for (ranks, config, names_source) in [(1, &offloaded, false), (3, &plain, true), (3, &offloaded, false)] {
        let run = tempfile::tempdir()?;
        let read = job().threads(ranks, |comm| {
            let read = RefCell::new(Vec::new());
            let source = |spec: &ParamSpec, start, out: SliceMut<'_>| {
                read.borrow_mut().extend((spec.name() == "pieces").then_some([start, start + out.len()]));
                Initialiser::new(0).fill(spec, start, out)
            };
            let setup = Setup::new(&comm, config).weights(&source);
            let partition =
                if names_source { setup.frozen_source("base") } else { setup }.partition(specs.clone())?;
            assert!(bytes(partition.allgather_params_coalesced(&ids)?)? == want, "on {ranks} rank(s)");
            for (&id, want) in ids.iter().zip(&want) {
                assert!(
                    partition
                        .read(id, Content::Weights)?
                        .is_none_or(|whole| whole.host().unwrap().bytes() == want)
                );
            }
            let mut checkpoints = Checkpoints::open(&comm, run.path())?;
            checkpoints.save(&partition, json!(null))?;
            checkpoints.wait()?;
            let ends = read.take().concat();
            anyhow::Ok((ends.iter().min().copied(), ends.iter().max().copied()))
        })?;
        assert!(read.windows(2).all(|pair| pair[0].1 == pair[1].0), "ranks read {read:?}");

        let checkpoint = Checkpoint::open(run.path().join("step-0"))?;
        // A checkpoint's declarations do not say how a parameter starts.
        let verify = |seed| {
            checkpoint.verify_source(&|saved: &ParamSpec, start, out: SliceMut<'_>| {
                let spec = specs.iter().find(|spec| spec.name() == saved.name()).unwrap();
                Initialiser::new(seed).fill(spec, start, out)
            })
        };
        verify(0)?;
        assert_eq!(verify(1).is_err(), names_source);
        let source = Initialiser::new(if names_source { 0 } else { 1 });
        job().threads(2, |comm| {
            let resume =
                |specs| Setup::new(&comm, &plain).weights(&source).resume(&checkpoint).partition(specs);
            assert!(bytes(resume(specs.clone())?.allgather_params_coalesced(&ids)?)? == want);
            let mut other = specs.clone();
            other[1] = other[1].clone().encoded(Encoding::INT8);
            let text = resume(other).unwrap_err().to_string();
            assert!(text.contains("nf4/64") && text.contains("int8/256"), "{text}");
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn what_would_lose_precision_twice_or_cannot_be_encoded_is_refused() -> Result<()> {
    let (files, comm, config) = (Safetensors::open([RECORDED])?, job().join()?, Config::default());
    let wrapper = |spec: &ParamSpec, start, out: SliceMut<'_>| files.fill(spec, start, out);
    let nf4 = frozen("single", ODD).encoded(Encoding::NF4);
    let cases: [(ParamSpec, &dyn Source, &str); 8] = [
        (nf4.clone().with_trainable(true), &files, "only a frozen parameter"),
        (nf4.clone().with_dtype(DType::U8), &files, "decodes only to"),
        (nf4.clone().encoded(fp8(Scales::Blocks(0))), &files, "blocks are empty"),
        (ParamSpec::new("v", [9], DType::F32).frozen().encoded(Encoding::FP8), &files, "need a matrix"),
        (nf4.clone().encoded(Encoding::FP8), &files, "not quantised twice"),
        (frozen("single", [131, 129]).encoded(Encoding::NF4), &files, "[129, 131]"),
        (frozen("tiles", EVEN).encoded(fp8(Scales::Tiles(4, 16))), &files, "fp8/8x16"),
        (nf4.clone(), &wrapper, "fill_encoded"),
    ];
    for (spec, source, words) in cases {
        let error = Setup::new(&comm, &config).weights(source).partition(vec![spec]).unwrap_err();
        let text = format!("{:#}", anyhow::Error::from(error));
        assert!(text.contains(words), "{text}");
    }

    let mut partition = Setup::new(&comm, &config).weights(&files).partition(vec![nf4])?;
    let mut gathered = partition.gathered(&[FIRST])?;
    gathered.get_mut(FIRST).unwrap().as_mut_slice()?[0] = bf16::ONE;
    assert!(gathered.commit().unwrap_err().to_string().contains("quantise it twice"));
    let own = partition.read_shard(FIRST, Content::Weights)?;
    assert!(own.host()?.bytes() == raw("decoded.single") && partition.shard_range(FIRST)?.len() == own.len());
    assert!(partition.write_shard(FIRST, Content::Weights, &own).unwrap_err().to_string().contains("twice"));
    assert!(partition.set_trainable(&[FIRST], true).unwrap_err().to_string().contains("keep it frozen"));
    Ok(())
}

#[test]
fn a_stored_scale_or_code_that_is_not_finite_is_refused() -> Result<()> {
    let (comm, config, folder) = (job().join()?, Config::default(), tempfile::tempdir()?);
    for (name, damaged) in [("single", "single.absmax"), ("tiles", "tiles")] {
        let (mut file, part, path) = (std::fs::read(RECORDED)?, raw(damaged), folder.path().join(name));
        let at = file.windows(part.len()).position(|window| window == part).unwrap();
        file[at..at + 4].fill(0xff);
        std::fs::write(&path, file)?;
        let files = Safetensors::open([path])?;
        let loaded =
            Setup::new(&comm, &config).weights(&files).partition(vec![files.quantised(name)?.unwrap()]);
        assert!(matches!(loaded, Err(Error::NonFiniteSource { .. })), "{loaded:?}");
    }
    Ok(())
}

#[test]
fn a_state_that_does_not_fit_its_tensors_or_is_fp4_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, from, to, words) in [
        ("single", "\"blocksize\": 64", "\"blocksize\": 84", "265 scales, but its state calls for 202"),
        ("single", "[129, 131]", "[129, 130]", "8450 bytes of codes"),
        ("double", "\"nested_blocksize\": 256", "\"nested_blocksize\": 956", "2 nested scales"),
        ("single", "__nf4", "__fp4", "FP4"),
    ] {
        let (mut file, path) = (std::fs::read(RECORDED)?, folder.path().join(name));
        while let Some(at) = file.windows(from.len()).position(|window| window == from.as_bytes()) {
            file[at..at + to.len()].copy_from_slice(to.as_bytes());
        }
        std::fs::write(&path, file)?;
        let text = Safetensors::open([path])?.quantised(name).unwrap_err().to_string();
        assert!(text.contains(words), "{text}");
    }
    Ok(())
}

#[test]
fn zero_plus_plus_rounds_large_weights_in_gathers_and_leaves_the_masters_exact() -> Result<()> {
    let config = config(json!({"zero_optimization": {
        "stage": 3, "param_persistence_threshold": 10, "zero_quantized_weights": true,
        "zero_quantized_nontrainable_weights": true, "zero_hpz_partition_size": 2,
    }}));
    let spec =
        |name, len| ParamSpec::new(name, [len], DType::F32).init(Init::Uniform { low: -1.0, high: 1.0 });
    let specs = vec![spec("large", 2001), spec("small", 10), spec("frozen", 777).frozen()];
    let ids = [0, 1, 2].map(ParamId::new);
    job().threads(4, |comm| {
        let mut partition = Setup::new(&comm, &config).partition(specs.clone())?;
        let encodings: Vec<_> = partition.params().iter().map(ParamSpec::encoding).collect();
        assert_eq!(encodings, [None, None, Some(Encoding::INT8)]);
        let first = partition.allgather_params_coalesced(&ids)?.wait()?;
        for (at, spec) in specs.iter().enumerate() {
            let mut exact = vec![0f32; spec.numel()];
            Initialiser::new(0).fill(spec, 0, SliceMut::new(&mut exact))?;
            let errors =
                first[at].as_slice::<f32>()?.iter().zip(&exact).map(|(got, want)| (got - want).abs());
            let worst = errors.fold(0.0, f32::max);
            // Half a step of 1/127.
            assert!(if at == 1 { worst == 0.0 } else { worst > 0.0 && worst <= 1.0 / 254.0 }, "{worst}");
            let kept = partition.gathered(&ids)?.get(ids[at]).unwrap().to_vec::<f32>()?;
            assert_eq!(kept == exact, spec.is_trainable());
        }

        // The whole job's collectives, and the values.
        let again = |partition: &Partition, at: usize| {
            let before = comm.collectives();
            let whole = partition.allgather_params_coalesced(&[ids[at]])?.wait()?;
            anyhow::Ok((comm.collectives() - before, whole[0].to_vec::<f32>()? == first[at].to_vec::<f32>()?))
        };
        assert_eq!(
            [again(&partition, 0)?, again(&partition, 1)?, again(&partition, 2)?],
            [(0, true), (1, true), (0, true)]
        );
        partition.reduce_scatter(vec![(ids[0], Some(Buffer::from_vec(vec![1f32; 2001])))])?;
        partition.step()?;
        assert_eq!(
            [again(&partition, 0)?, again(&partition, 0)?, again(&partition, 2)?],
            [(1, false), (0, false), (0, true)]
        );
        partition.gathered(&ids)?.get_mut(ids[0]).unwrap().as_mut_slice::<f32>()?.fill(0.0);
        assert_eq!(partition.allgather_params_coalesced(&ids)?.wait()?[0].to_vec::<f32>()?, [0.0; 2001]);
        assert_eq!(again(&partition, 2)?, (0, true), "an edit outdates only its own parameter's copy");
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn secondary_shards_change_no_bit() -> Result<()> {
    let (want, folder) = (train(1, json!({}), |setup| setup)?, tempfile::tempdir()?);
    let with_groups = |mut changes: serde_json::Value, size: usize| {
        changes["zero_optimization"]["zero_hpz_partition_size"] = size.into();
        changes["zero_optimization"]["max_reuse_distance"] = 0.into();
        train(4, changes, |setup| setup)
    };
    assert_eq!(with_groups(json!({}), 2)?, want);
    assert_eq!(with_groups(json!({}), 16)?, want);
    assert_eq!(with_groups(offloads(folder.path())[0].clone(), 2)?, want);
    assert_eq!(with_groups(json!({}), 3)?, want);
    Ok(())
}
