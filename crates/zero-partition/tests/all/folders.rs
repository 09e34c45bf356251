//! Good work is never condemned: what is damage, what is no checkpoint, and saves that nobody waits for.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use crate::checkpoints::{names, train};
use crate::job;

#[test]
fn an_io_error_is_reported_as_itself_and_renames_nothing() -> Result<()> {
    let folder = tempdir()?;
    train(folder.path(), 2, &json!({}), 2)?;
    let newest = |comm: Comm| anyhow::Ok(Checkpoints::open(&comm, folder.path())?.newest());
    for name in ["manifest.json", "rank-00001.safetensors"] {
        let (path, away) = (folder.path().join("step-2").join(name), folder.path().join("step-2/away"));
        fs::rename(&path, &away)?;
        // A link to itself gives ELOOP, even to root.
        std::os::unix::fs::symlink(&path, &path)?;
        for outcome in job().threads(3, newest)? {
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::Unreadable { .. }) && !error.is_bad_input(), "{error}");
            assert!(error.to_string().contains(name) && !error.to_string().contains("damaged"), "{error}");
        }
        assert_eq!(names(folder.path()), ["step-1", "step-2"]);
        fs::rename(&away, &path)?;
    }
    assert_eq!(job().threads(1, newest)?.remove(0)?.unwrap().step(), 2);
    Ok(())
}

#[test]
fn a_folder_that_is_no_checkpoint_is_called_what_it_is() -> Result<()> {
    let open = |name: &str, files: &[&str]| {
        let scratch = tempdir()?;
        let folder = scratch.path().join(name);
        fs::create_dir(&folder)?;
        for file in files.iter().map(|file| folder.join(file)) {
            fs::create_dir_all(file.parent().unwrap())?;
            fs::write(file, "{}")?;
        }
        anyhow::Ok(Checkpoint::open(folder).unwrap_err())
    };
    let kinds: [(&str, &[&str], &str); 12] = [
        ("a", &[], "an empty folder"),
        ("a", &["adapter_config.json", "adapter_model.safetensors", "config.json"], "a LoRA adapter"),
        ("step-5", &["adapter_config.json"], "a LoRA adapter"),
        ("a", &["config.json", "model.safetensors"], "a model"),
        ("a", &["step-9/manifest.json", "step-10/manifest.json"], "a/step-10"),
        ("a", &["metrics.jsonl", "checkpoints/step-4/manifest.json"], "a run's folder"),
        ("a", &["metrics.jsonl", "final/config.json"], "a run that has no checkpoint"),
        ("a", &["latest", "global_step3/mp_rank_00_model_states.pt", "config.json"], "DeepSpeed"),
        ("a", &["bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"], "DeepSpeed"),
        ("step-5.partial", &["rank-00000.safetensors"], "never finished"),
        ("a", &["notes.txt"], "neither"),
        ("a", &["manifest.json", "index.html"], "neither"),
    ];
    for (name, files, words) in kinds {
        let error = open(name, files)?;
        assert!(matches!(error, Error::NotACheckpoint { .. }) && error.is_bad_input(), "{error}");
        assert!(error.to_string().contains(words) && !error.to_string().contains("remove"), "{error}");
    }
    for (name, files) in [("step-5", &[][..]), ("copy", &["rank-00000.safetensors"])] {
        assert!(matches!(open(name, files)?, Error::Damaged { .. }));
    }
    let file = tempfile::NamedTempFile::new()?;
    assert!(Checkpoint::open(file.path()).unwrap_err().to_string().contains("it is a file"));
    assert!(
        Checkpoint::open(file.path().with_extension("x")).unwrap_err().to_string().contains("does not exist")
    );
    Ok(())
}

#[test]
fn a_save_that_nobody_waits_for_is_committed() -> Result<()> {
    for ranks in [1, 2, 3, 4] {
        let folder = tempdir()?;
        job().threads(ranks, |comm| {
            let partition = Setup::new(&comm, &Config::default()).partition(vec![ParamSpec::new(
                "w",
                [9],
                DType::F32,
            )])?;
            Checkpoints::open(&comm, folder.path())?.save(&partition, Value::Null)
        })?;
        assert_eq!(names(folder.path()), ["step-0"]);
        assert_eq!(names(&folder.path().join("step-0")).len(), ranks + 1);
        Checkpoint::open(folder.path().join("step-0"))?.verify()?;
    }
    Ok(())
}
