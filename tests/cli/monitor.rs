//! What a run shows of itself: progress lines, TensorBoard's events, tables, the loss curve and the trace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

pub fn events(trace: &Path) -> Vec<Value> {
    serde_json::from_value(read_json(trace)["traceEvents"].take()).unwrap()
}

pub fn named<'a>(events: &'a [Value], name: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["name"] == name)
}

/// A config with a batch of 4 that sends both kinds of record to `folder/job`.
fn monitored(scratch: &Scratch, folder: &Path) -> PathBuf {
    let section = json!({"enabled": true, "output_path": folder, "job_name": "job"});
    let config = json!({"train_batch_size": 4, "tensorboard": section, "csv_monitor": section});
    scratch.file("config.json", config.to_string())
}

fn table(path: PathBuf) -> (String, Vec<(u64, f64)>) {
    let text = fs::read_to_string(path).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let rows = rows.lines().map(|row| row.split_once(',').unwrap());
    (header.to_owned(), rows.map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap())).collect())
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let digits = bytes.split_off(..=bytes.iter().position(|byte| *byte < 0x80).unwrap()).unwrap();
    digits.iter().rfold(0, |value, digit| value << 7 | u64::from(digit & 0x7f))
}

/// A protocol buffer's fields: each one's number, and its value as an integer or as bytes.
fn fields(mut bytes: &[u8]) -> Vec<(u64, u64, &[u8])> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = varint(&mut bytes);
        let (integer, len) = match key & 7 {
            0 => (varint(&mut bytes), 0),
            1 => (0, 8),
            2 => (0, varint(&mut bytes)),
            _ => (0, 4),
        };
        fields.push((key >> 3, integer, bytes.split_off(..len as usize).unwrap()));
    }
    fields
}

/// A series as TensorBoard shows it: files in the order of their names, where a restart hides what it replaces.
fn shown(folder: &Path, tag: &str) -> Vec<(u64, f32)> {
    let masked_crc = |bytes: &[u8]| {
        let bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
        let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit));
        crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let paths: BTreeSet<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    let mut series: Vec<(u64, f32)> = Vec::new();
    for path in paths.iter().filter(|path| path.to_str().unwrap().contains("tfevents")) {
        let mut rest = &fs::read(path).unwrap()[..];
        while !rest.is_empty() {
            let mut checked = |len: usize| {
                let part = rest.split_off(..len).unwrap();
                assert_eq!(rest.split_off(..4).unwrap(), masked_crc(part));
                part
            };
            let len = u64::from_le_bytes(checked(8).try_into().unwrap());
            match fields(checked(len as usize))[1..] {
                [(2, step, _), (7, ..)] => series.retain(|point| point.0 < step),
                [(2, step, _), (5, _, summary)] => {
                    let values = fields(summary).into_iter().map(|value| fields(value.2));
                    let values = values.filter(|value| value[0].2 == tag.as_bytes());
                    series.extend(
                        values.map(|value| (step, f32::from_le_bytes(value[1].2.try_into().unwrap()))),
                    );
                }
                ref other => assert_eq!(other[1], (3, 0, &b"brain.Event:2"[..])),
            }
        }
    }
    series
}

/// Asserts that the tables, the events and the picture hold just what the run's own records do.
#[track_caller]
fn assert_agree(run: &Run, folder: &Path) {
    let series = [
        ("metrics.jsonl", "loss", "train_loss"),
        ("metrics.jsonl", "lr", "lr"),
        ("metrics.jsonl", "grad_norm", "grad_norm"),
        ("eval.jsonl", "loss", "eval_loss"),
    ];
    let picture = fs::read_to_string(run.out.join("loss.svg")).unwrap();
    let mut dots = 0;
    for (file, field, name) in series {
        let point = |line: &Value| (4 * line["step"].as_u64().unwrap(), line[field].as_f64().unwrap());
        let want: Vec<_> = read_lines(run.out.join(file)).iter().map(point).collect();
        assert_eq!(
            table(folder.join(format!("Train_Samples_{name}.csv"))),
            (format!("step,{name}"), want.clone())
        );
        let narrow: Vec<_> = want.iter().map(|&(samples, value)| (samples, value as f32)).collect();
        assert_eq!(shown(folder, &format!("Train/Samples/{name}")), narrow, "{name}");
        if field == "loss" {
            let (samples, loss) = want[want.len() - 1];
            assert!(picture.contains(&format!("loss: {loss:.4} at step {}", samples / 4)), "{picture}");
            dots += want.len();
        }
    }
    assert_eq!(picture.matches("<circle").count(), dots);
}

#[test]
fn the_records_follow_the_run_through_a_resume_and_a_replacement() {
    let scratch = Scratch::new();
    let (logs, held_out) = (scratch.fresh("logs"), scratch.data(&uneven_lines(4)));
    let train = scratch.train().set("--config", monitored(&scratch, &logs)).set("--eval-data", held_out);
    let (train, folder) =
        (train.with("--ranks 2 --lora 2 --steps 5 --save-every 2 --eval-every 2"), logs.join("job"));
    assert_agree(&train.succeeds(), &folder);

    // As after a crash, the records reach past the newest checkpoint.
    for step in [4, 5] {
        fs::remove_dir_all(train.out().join(format!("checkpoints/step-{step}"))).unwrap();
    }
    let train = train.with("--resume --ranks 1 --steps 4 --lr 0.01");
    assert_agree(&train.succeeds(), &folder);
    let kept = folder.join("Train_Samples_train_loss.1.csv");
    assert!(!kept.exists());

    let before = table(folder.join("Train_Samples_train_loss.csv"));
    assert_agree(&train.without("--resume").with("--overwrite --steps 1 --seed 3").succeeds(), &folder);
    assert_eq!(table(kept), before);
}

#[test]
fn a_resume_leaves_no_second_copy_of_a_table() {
    let scratch = Scratch::new();
    let (logs, held_out) = (scratch.fresh("logs"), scratch.data(&uneven_lines(2)));
    let train = scratch.train().set("--config", monitored(&scratch, &logs)).set("--eval-data", held_out);
    let train = train.with("--lora 1 --seq-len 8 --steps 4 --save-every 2 --eval-every 3 --resume");
    train.succeeds();
    // As after a crash before the first evaluation's checkpoint, and then one before any.
    for lost in ["checkpoints/step-4", "checkpoints"] {
        ["final", lost].iter().for_each(|name| fs::remove_dir_all(train.out().join(name)).unwrap());
        assert_agree(&train.succeeds(), &logs.join("job"));
        let names = fs::read_dir(logs.join("job")).unwrap().map(|file| file.unwrap().path());
        assert_eq!(names.filter(|name| name.extension().unwrap() == "csv").count(), 5, "{lost}");
    }
}

#[test]
fn off_a_terminal_progress_is_plain_lines_and_a_name_stays_text_in_the_picture() {
    let scratch = Scratch::new();
    let model = scratch.fresh("<b>&\u{1}");
    fs::rename(scratch.copy("model"), &model).unwrap();
    let run = scratch.train().set("--model", model).with("--ranks 2").succeeds();
    let line = run.log.lines().find(|line| line.starts_with("step 1/2: ")).unwrap();
    for part in [&format!("loss {:.4}", run.column("loss")[0]), " tokens/s", "iB/rank", "s left"] {
        assert!(line.contains(part), "{part} in {line}");
    }
    assert!(run.log.contains("\nstep 2/2: ") && !run.log.contains(['\r', '\u{1b}']), "{}", run.log);
    assert!(fs::read_to_string(run.out.join("loss.svg")).unwrap().contains("&lt;b&gt;&amp;\u{fffd}</text>"));
}

#[test]
fn a_trace_has_every_ranks_compute_gathers_and_waits_and_changes_no_bit() {
    let scratch = Scratch::new();
    let train = || scratch.train().with("--ranks 4 --stages 2 --accumulation 2 --recompute --save-every 2");
    let path = scratch.fresh("new").join("trace.json");
    train().set("--trace", &path).succeeds().assert_same_bits(&train().succeeds(), "traced");

    let events = events(&path);
    for rank in 0..4 {
        let mine: Vec<_> = events.iter().filter(|event| event["pid"] == rank).cloned().collect();
        let title = &named(&mine, "process_name").next().unwrap()["args"]["name"];
        assert_eq!(*title, format!("rank {rank} (stage {})", rank / 2));
        let work = [
            "read data",
            "forward",
            "recompute",
            "backward",
            "optimizer",
            "checkpoint",
            "gather",
            "reduction",
        ];
        for name in work.into_iter().chain(["wait for gather", "wait for messages", "wait for ranks"]) {
            assert!(named(&mine, name).next().is_some(), "rank {rank} has no {name}");
        }
        assert_eq!(named(&mine, "step").count(), 2);

        // Viewers drop slices of one thread that overlap without nesting, and flights that never end.
        let nanos = |event: &Value, key| (event[key].as_f64().unwrap() * 1e3).round() as i64;
        let slices = mine.iter().filter(|event| event["ph"] == "X");
        let slices: Vec<_> =
            slices.map(|event| (nanos(event, "ts"), nanos(event, "ts") + nanos(event, "dur"))).collect();
        assert!(slices.iter().all(|a| slices.iter().all(|b| !(a.0 < b.0 && b.0 < a.1 && a.1 < b.1))));
        let mut flights = BTreeMap::<_, String>::new();
        for event in mine.iter().filter(|event| event["cat"] == "in flight") {
            *flights.entry(event["id2"].to_string()).or_default() += event["ph"].as_str().unwrap();
        }
        assert!(flights.values().all(|phases| phases == "be"));
    }

    scratch.train().set("--trace", &path).succeeds();
    assert!(self::events(&path).iter().all(|event| event["pid"] == 0));
}

#[test]
fn a_path_that_cannot_take_a_record_is_refused_and_nothing_is_lost() {
    let scratch = Scratch::new();
    let file = scratch.file("notes.txt", "precious");
    let train = || scratch.train().with("--ranks 2");
    train().set("--trace", &file).is_refused(&["--trace", "not a trace"]);
    train().set("--trace", file.join("trace.json")).is_refused(&["cannot write --trace"]);
    train().set("--config", monitored(&scratch, &file)).is_refused(&["notes.txt", "tensorboard.output_path"]);
    assert_eq!(fs::read_to_string(file).unwrap(), "precious");

    let train = train();
    fs::create_dir_all(train.out().join("loss.svg")).unwrap();
    assert_eq!(train.succeeds().log.matches("training goes on without it").count(), 1);
}

#[test]
fn the_share_of_the_peak_counts_each_sample_once_and_no_padding() {
    let (scratch, lines) = (Scratch::new(), uneven_lines(8));
    let train = || {
        scratch
            .train()
            .set("--data", scratch.data(&lines))
            .with("--no-shuffle --batch-size 4 --micro-batch 2")
    };
    let unknown = train().succeeds();
    assert!(read_lines(unknown.out.join("metrics.jsonl"))[0].get("peak_share").is_none());
    assert!(!unknown.log.contains("peak"), "{}", unknown.log);

    // Six operations for each multiply-add of the forward pass, which leaves out a sample's last token.
    let (matrices, queries) = (3 * 35 * (2 * 280 + 2 * 56 + 3 * 59) + 259 * 35, 280);
    let operations = |line: &Value| {
        let tokens = line["input_ids"].as_array().unwrap().len() - 1;
        (6 * (tokens * matrices + 3 * queries * tokens * (tokens + 1))) as f64
    };
    let wanted: Vec<f64> = lines.chunks(4).map(|step| step.iter().map(operations).sum()).collect();
    for layout in ["--ranks 2", "--ranks 2 --stages 2 --recompute", "--ranks 2 --sequence-ranks 2 --pack"] {
        let run = train().with("--peak-tflops 0.004").with(layout).succeeds();
        let (shares, seconds) = (run.column("peak_share"), run.column("seconds"));
        let counted: Vec<_> =
            shares.iter().zip(&seconds).map(|(share, seconds)| share * seconds * 8e9).collect();
        assert_close(&counted, &wanted, |operations| 1e-9 * operations, layout);
        let percent = 100.0 * wanted.iter().sum::<f64>() / seconds.iter().sum::<f64>() / 8e9;
        let summary = format!("the steps reached {percent:.1}% of the devices' peak of 0.008 TFLOP/s");
        assert!(run.log.contains(&summary), "{summary} in {}", run.log);
    }
}

#[test]
fn steps_that_are_filled_by_tokens_count_their_mean_samples() {
    let scratch = Scratch::new();
    let (logs, lines) = (scratch.fresh("logs"), vec![json!({"input_ids": [1, 2, 3, 4]}); 10]);
    let train =
        scratch.train().set("--data", scratch.data(&lines)).set("--config", monitored(&scratch, &logs));
    train.with("--pack --seq-len 8 --batch-tokens 20").succeeds();
    let (_, rows) = table(logs.join("job/Train_Samples_train_loss.csv"));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.0)), [5, 10]);
}
