//! Damaged checkpoints and a full disk: a clear message, and the earlier checkpoint still serves.

use std::fs;
use std::path::Path;
use std::process::Command;

use xxhash_rust::xxh3::xxh3_64;

use crate::export::export;
use crate::job::machine;
use crate::resume::{names, short};
use crate::support::*;

const SHARD: &str = "rank-00001.safetensors";
const MANIFEST: &str = "manifest.json";

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

pub fn flip_last_byte(path: &Path) {
    edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1);
}

fn replace(path: &Path, from: &str, to: &str) {
    fs::write(path, fs::read_to_string(path).unwrap().replace(from, to)).unwrap();
}

#[test]
fn each_damage_is_named_and_passed_over() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2 --ranks 2 --save-every 1 --resume");
    let (stopped, unbroken) = (train().succeeds(), train().with("--steps 3").succeeds());
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 7] = [
        (|step| flip_last_byte(&step.join(SHARD)), "do not match their checksum"),
        (|step| edit(&step.join(SHARD), |bytes| bytes.truncate(100)), "truncated"),
        (|step| fs::remove_file(step.join(SHARD)).unwrap(), "cannot read rank-00001"),
        (|step| fs::remove_file(step.join(MANIFEST)).unwrap(), "cannot read manifest.json"),
        (|step| edit(&step.join(MANIFEST), |bytes| bytes.truncate(100)), "garbled"),
        (|step| replace(&step.join(MANIFEST), "\"seed\":0", "\"seed\":1"), "does not match its checksum"),
        (|step| replace(&step.join(MANIFEST), SHARD, &format!("../step-1/{SHARD}")), "outside its folder"),
    ];
    for (damage, words) in damages {
        let out = stopped.copy(&scratch);
        let resume = train().set("--out", &out).with("--steps 3");
        damage(&out.join("checkpoints/step-2"));
        let exported = export(&scratch, &out.join("checkpoints/step-2"), &[]);
        exported.failed(2, &["step-2", words]);
        assert!(!exported.out.exists());
        resume.succeeds().said("passing over").said(words).assert_is(&unbroken, words);

        (1..=3).for_each(|step| damage(&out.join(format!("checkpoints/step-{step}"))));
        let refused = resume.run();
        refused.failed(2, &["step-3 is damaged", words]);
        refused.assert_is(&unbroken, "what a refused run leaves");
    }
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_not_passed_over() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--lora 2 --ranks 2 --save-every 1 --resume");
    let folder = train.succeeds().out.join("checkpoints");
    let shard = folder.join("step-2").join(SHARD);
    fs::remove_file(&shard).unwrap();
    // A link to itself gives ELOOP, even to root.
    std::os::unix::fs::symlink(&shard, &shard).unwrap();
    train.run().failed(1, &[SHARD, "symbolic links"]);
    assert_eq!(names(folder), ["step-1", "step-2"]);
}

#[test]
fn a_newer_format_is_not_passed_over() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--lora 2 --save-every 1 --resume");
    let folder = train.succeeds().out.join("checkpoints");
    let manifest = folder.join("step-2").join(MANIFEST);
    replace(&manifest, "\"version\":2", "\"version\":3");
    // As its writer would have, since a manifest that fails its checksum is merely damaged.
    edit(&manifest, |bytes| {
        let (checksum, rest) = bytes[r#"{"checksum":""#.len()..].split_at_mut(16);
        checksum.copy_from_slice(format!("{:016x}", xxh3_64(rest)).as_bytes());
    });
    train.run().failed(2, &["format version 3", "upgrade"]);
    export(&scratch, &folder, &[]).failed(2, &["format version 3", "upgrade"]);
    assert_eq!(names(folder), ["step-1", "step-2"]);
}

#[test]
fn metrics_are_cut_back_to_the_checkpoint_and_a_gap_is_named() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2 --resume");
    let (stopped, unbroken) = (train().succeeds(), train().with("--steps 4").succeeds());
    let resume = |out| train().set("--out", out).with("--steps 4").succeeds();

    let out = stopped.copy(&scratch);
    fs::copy(unbroken.out.join("metrics.jsonl"), out.join("metrics.jsonl")).unwrap();
    edit(&out.join("metrics.jsonl"), |bytes| bytes.truncate(bytes.len() - 9));
    resume(out).assert_is(&unbroken, "a line too many, and half of another");

    fs::remove_file(stopped.out.join("metrics.jsonl")).unwrap();
    assert_eq!(resume(stopped.out).said("lacks steps 1 to 2").column("step"), [3.0, 4.0]);
}

#[test]
fn a_full_disk_fails_the_save_and_spares_the_checkpoint_before() {
    if !machine::can_unshare(&["--mount"], "mount -t tmpfs none /tmp") {
        return;
    }
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--ranks 2 --steps 3 --save-every 1 --keep 1 --resume");
    let unbroken = train().succeeds();
    let files = fs::read_dir(unbroken.out.join("checkpoints/step-3")).unwrap();
    let checkpoint: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();

    // The small disk exists only in this command's namespace, so what the run leaves is copied out.
    let (disk, left) = (scratch.fresh("disk"), scratch.fresh("left"));
    fs::create_dir(&disk).unwrap();
    let on_small_disk = |script: &str| {
        let mount = format!("mount -t tmpfs -o size={} none \"$DISK\" || exit; {script}", checkpoint * 3 / 2);
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--map-root-user", "--mount", "sh", "-c", &mount, "sh"])
            .env("DISK", &disk)
            .env("LEFT", &left);
        unshare
    };
    let cramped = train().set("--out", &disk);
    let (zero, mut command) =
        (cramped.command(), on_small_disk(r#""$@"; status=$?; cp -r "$DISK" "$LEFT"; exit $status"#));
    cramped
        .run_as(command.arg(zero.get_program()).args(zero.get_args()))
        .failed(1, &["No space left", "unharmed"]);
    assert_eq!(names(left.join("checkpoints")), ["step-1"]);
    train().set("--out", left).succeeds().assert_is(&unbroken, "after a full disk");
}
