//! Weights to and from safetensors files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use zero_partition::*;

use crate::job;
use crate::toy::masters;

fn specs(dtype: DType) -> Vec<ParamSpec> {
    let random = |name, shape: &[usize], dtype| {
        ParamSpec::new(name, shape, dtype).init(Init::Uniform { low: -1.0, high: 1.0 })
    };
    vec![
        random("odd", &[3], DType::BF16),
        random("large", &[101, 401], dtype),
        random("empty", &[0, 2], dtype),
    ]
}

fn save(path: &Path) -> Result<Vec<f32>> {
    let saved = job().threads(3, |comm| {
        let partition = Setup::new(&comm, &Config::default()).partition(specs(DType::F32))?;
        partition.save(path, Content::Weights, |spec| Some(spec.name().to_owned()))?;
        masters(&partition)
    });
    Ok(saved?.remove(0))
}

fn load(path: &Path, specs: &[ParamSpec]) -> Result<Vec<f32>> {
    let source = Safetensors::open([path])?;
    let load =
        |comm| masters(&Setup::new(&comm, &Config::default()).weights(&source).partition(specs.to_vec())?);
    Ok(job().threads(2, load)?.remove(0))
}

#[test]
fn a_file_is_standard_and_loads_on_other_ranks_and_dtypes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    let saved = save(&path)?;
    let bytes = fs::read(&path)?;
    assert_eq!(
        safetensors::SafeTensors::deserialize(&bytes)?.tensor("large")?.data(),
        bytemuck::cast_slice::<_, u8>(&saved[3..])
    );
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);

    assert!(load(&path, &specs(DType::F32))? == saved);
    assert!(
        load(&path, &specs(DType::BF16))?
            .into_iter()
            .eq(saved.iter().map(|&value| bf16::from_f32(value).to_f32()))
    );
    Ok(())
}

#[test]
fn bad_files_are_named_with_their_fault() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    let refused = |specs: &[ParamSpec], fault: &str| {
        let error = load(&path, specs).unwrap_err().downcast::<Error>().unwrap();
        let text = error.to_string();
        assert!(
            error.is_bad_input() && text.contains("weights.safetensors") && text.contains(fault),
            "{text}"
        );
    };
    refused(&[], "No such file");
    save(&path)?;
    refused(&[ParamSpec::new("other", [3], DType::F32)], "`other` is not in it");
    refused(&[ParamSpec::new("large", [401, 101], DType::F32)], "[101, 401] there but [401, 101]");
    refused(&[ParamSpec::new("odd", [3], DType::U8).frozen()], "BF16 there but u8");
    assert!(Safetensors::open([&path, &path]).unwrap_err().to_string().contains("keep one of them"));

    let whole = fs::read(&path)?;
    for len in [0, 5, 8, 40, whole.len() - 1] {
        fs::write(&path, &whole[..len])?;
        refused(&[], "truncated");
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1")?;
    refused(&[], "not a safetensors file");
    fs::write(&path, [&whole[..9], b"!", &whole[10..]].concat())?;
    refused(&[], "header is damaged");
    Ok(())
}

#[test]
fn a_failed_or_lone_save_ends_the_job_and_says_why() {
    let text = save(Path::new("/no/such/folder/weights.safetensors")).unwrap_err().to_string();
    assert!(text.starts_with("cannot write /no/such/folder"), "{text}");

    let lone = job().threads(2, |comm| {
        let mut partition = Setup::new(&comm, &Config::default()).partition(specs(DType::F32))?;
        if comm.rank() == 0 {
            partition.save("unwritten", Content::Weights, |_| None)
        } else {
            partition.step().map(drop)
        }
    });
    let text = lone.unwrap_err().to_string();
    assert!(text.contains("save weights") && text.contains("optimizer step"), "{text}");
}

#[test]
fn any_range_of_a_renamed_and_transposed_tensor_is_read() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..100 {
        // Whole numbers up to 225, which every dtype holds.
        let (rows, columns) = (rng.usize(1..16), rng.usize(1..16));
        let counting = |_: &ParamSpec, start: usize, out: device::SliceMut<'_>| {
            let values: Vec<_> = (start..start + out.len()).map(|index| index as f32).collect();
            out.bytes().copy_from_slice(bytemuck::cast_slice(&values));
            Ok(())
        };
        Safetensors::write(&path, &[ParamSpec::new("model.old", [columns, rows], DType::F32)], &counting)?;
        let files =
            Safetensors::open([&path])?.strip_prefix("model.")?.rename(|name| name.replace("old", "new"))?;
        let files = files.transpose(|name| name == "new")?;

        let dtype = [DType::F32, DType::BF16, DType::F16][rng.usize(..3)];
        let start = rng.usize(..=rows * columns);
        let range = start..rng.usize(start..=rows * columns);
        let mut got = Device::host().zeros(dtype, range.len())?;
        files.fill(&ParamSpec::new("new", [rows, columns], dtype), start, got.host_mut()?)?;
        let want: Vec<_> = range.map(|index| (index % columns * rows + index / columns) as f32).collect();
        assert_eq!(Device::host().cast(&got, DType::F32)?.into_vec::<f32>()?, want);
    }
    Ok(())
}

#[test]
fn a_missing_tensor_gets_the_nearest_name_unless_it_may_be_fresh() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    let spec = |name: &str, value| ParamSpec::new(name, [1], DType::F32).init(Init::Constant(value));
    let stored = ["transformer.h.0.bias", "h.1.bias", "lora_a"].map(|name| spec(name, 1.0));
    Safetensors::write(&path, &stored, &Initialiser::new(0))?;
    let open = || Safetensors::open([&path]).unwrap();
    let weights = open().fresh(0, |name| name.starts_with("lora"));
    let value = |name| {
        let mut value = [0f32];
        weights.fill(&spec(name, 2.0), 0, device::SliceMut::new(&mut value)).map(|()| value[0])
    };
    assert_eq!((value("lora_a")?, value("lora_b")?), (1.0, 2.0));
    for (name, nearest) in [("h.0.bias", "transformer.h.0.bias"), ("h.1.bais", "h.1.bias")] {
        let text = value(name).unwrap_err().to_string();
        assert!(text.contains(&format!("`{name}` is not in it (the nearest is `{nearest}`)")), "{text}");
    }
    for (result, fault) in [
        (open().rename(|_| "same".into()), "would both be named `same`"),
        (open().transpose(|name| name == "lora_a"), "`lora_a` is [1], so it has no transpose"),
        (open().transpose(|name| name == "h.0.bias"), "chose no tensor"),
    ] {
        let text = result.unwrap_err().to_string();
        assert!(text.contains(fault), "{text}");
    }
    Ok(())
}
