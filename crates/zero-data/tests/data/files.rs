//! Every kind of file gives the samples that JSON Lines gives.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;

use serde_json::json;
use zero_data::{Dataset, Error, Options, Result};

use crate::support::*;

const TABLE: &str = "prompt,completion,id\n\"a, \"\"b\"\"\nc\", é,1\nq,,2\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn open(model: &Model, name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    Dataset::open(&[model.file(name, bytes)], &Options::new(), &model.encoder())
}

#[test]
fn tables_and_compressed_files_give_the_same_samples() {
    let model = Model::new(PLAIN);
    let rows =
        [json!({"prompt": "a, \"b\"\nc", "completion": " é"}), json!({"prompt": "q", "completion": ""})];
    let want = samples(&model.open(&json!(rows)).unwrap());
    let lines = rows.map(|row| format!("{row}\n").into_bytes());
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let excel = "\u{feff}sep=;\r\n;;\r\n Prompt ;COMPLETION;\r\n\"a, \"\"b\"\"\nc\"; é;\r\n\r\n Prompt ;COMPLETION;\r\nq;";
    let files: [(_, Vec<u8>); 10] = [
        ("a.csv", TABLE.into()),
        ("a.csv", "id, prompt, completion\n1, \"a, \"\"b\"\"\nc\",  é\n2, q, \n".into()),
        ("a.CSV", excel.into()),
        ("a.tsv", utf16("prompt\tcompletion\n\"a, \"\"b\"\"\nc\"\t é\nq\t\n")),
        ("a.csv.gz", gzip(TABLE.as_bytes())),
        ("a.csv", lines.concat()),
        ("a.jsonl", utf16(str::from_utf8(&lines.concat()).unwrap())),
        ("a.jsonl.gz", lines.each_ref().map(|line| gzip(line)).concat()),
        ("a.jsonl.zst", lines.each_ref().map(|line| zstd(line)).concat()),
        ("unnamed", gzip(&lines.concat())),
    ];
    for (name, bytes) in files {
        let got =
            open(&model, name, &bytes).unwrap_or_else(|error| panic!("{}: {error}", bytes.escape_ascii()));
        assert_eq!(samples(&got), want, "{}", bytes.escape_ascii());
    }

    let path = model.file("ansi.csv", encoding_rs::WINDOWS_1252.encode(TABLE).0);
    let named = |label| Dataset::open(&[&path], &Options::new().encoding(label)?, &model.encoder());
    assert_eq!(samples(&named("cp1252").unwrap()), want);
    for (label, words) in
        [("utf-8", "line 2: not UTF-8"), ("gbk", "line 2: not GBK"), ("klingon", "not an encoding")]
    {
        assert!(named(label).is_err_and(|error| error.to_string().contains(words)), "{label}");
    }

    let lists = "messages,input_ids,text\n\"[{\"\"role\"\": \"\"gpt\"\", \"\"content\"\": \"\"x\"\"}]\",,\n,\"[0, 1]\",\n,,t";
    assert_eq!(model.shown(&open(&model, "a.csv", lists).unwrap()), ["a:«x</s>»", "«<s></s>»", "«<s>t»"]);
}

#[test]
fn parquet_from_pyarrow_gives_its_rows_under_each_codec() {
    let model = Model::new(PLAIN);
    let want = samples(&model.open(&recorded_json("rows.json")).unwrap());
    let path = reference("rows.parquet");
    assert_eq!(samples(&Dataset::open(&[&path], &Options::new(), &model.encoder()).unwrap()), want);
    let error = Dataset::open(&[&path], &Options::new().column("input_ids", "").unwrap(), &model.encoder());
    assert!(error.unwrap_err().to_string().contains("rows.parquet, row 3: "));
}

#[test]
fn a_damaged_or_misshapen_file_is_refused_with_its_place() {
    let model = Model::new(PLAIN);
    let lines: String = (0..9000).map(|id| format!("{{\"input_ids\": [1, 2], \"id\": {id}}}\n")).collect();
    let short = |mut bytes: Vec<u8>| {
        bytes.truncate(bytes.len() - 3);
        bytes
    };
    for (name, bytes, words) in [
        ("a.gz", short(gzip(lines.as_bytes())), "a.gz, line "),
        ("a.zst", short(zstd(lines.as_bytes())), "a.zst, line "),
        ("a.parquet", short(fs::read(reference("rows.parquet")).unwrap()), "a.parquet cannot be read"),
        ("a.csv", format!("{TABLE}q,x,\"3\nq,x,4\n").into(), "line 5: a quote is not closed"),
        ("a.csv", format!("{TABLE}\nq,x,y,3\n").into(), "line 6: has 4 cells, but the header has 3"),
        ("a.csv", format!("{TABLE}q,x").into(), "line 5: has 2 cells"),
        ("a.csv", "text,Text\na,b".into(), "two columns are called `text`"),
        ("a.csv", "Q,A\na,b".into(), "its fields are `Q`, `A`"),
        ("a.csv", format!("A title,,\n{TABLE}").into(), "the first row must name the columns"),
        ("a.csv", "text\n".into(), "a.csv has no samples"),
        (
            "a.json",
            r#"[{"text": "a"}, {"text": "a", "text": "b"}]"#.into(),
            "line 1, sample 2: duplicate field",
        ),
    ] {
        let error = open(&model, name, bytes).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn several_files_follow_one_another() {
    let model = Model::new(PLAIN);
    let files =
        [model.file("a.txt.gz", gzip(b"a\nb")), model.file("b.txt", "c"), model.file("c.csv", "text\nd")];
    let data = Dataset::open(&files, &Options::new(), &model.encoder()).unwrap();
    assert_eq!(model.shown(&data), ["«<s>a»", "«<s>b»", "«<s>c»", "«<s>d»"]);
}

#[test]
fn an_edit_is_noticed_and_never_trained_on() {
    let model = Model::new(PLAIN);
    let path = model.path().join("a.txt");
    let data = open(&model, "a.txt", "one\ntwo\nsix\n").unwrap();
    let before = samples(&data);
    assert_eq!(data.changed_files().count(), 0);
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"ten", 4).unwrap();
    file.set_len(9).unwrap();
    assert_eq!(data.sample(0).unwrap(), before[0]);
    assert!([1, 2].iter().all(|&index| matches!(data.sample(index), Err(Error::Changed(_)))));
    assert_eq!(Vec::from_iter(data.changed_files()), [&path]);

    let data = open(&model, "a.txt", "one\ntwo\nsix\n").unwrap();
    fs::rename(model.file("b.txt", "ten\nten\nten\n"), &path).unwrap();
    assert!(samples(&data) == before && data.changed_files().count() == 1);
}

/// Version 0.1.0 saved these, and its runs resume only while they are the same.
#[test]
fn fingerprints_are_hashes_of_the_files_in_a_fixed_order() {
    let model = Model::new(PLAIN);
    model.file("special_tokens_map.json", "{}");
    model.file("chat_template.jinja", PLAIN);
    let hash = |names: &[&str]| {
        let bytes = names.iter().flat_map(|name| fs::read(model.path().join(name)).unwrap());
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&Vec::from_iter(bytes)))
    };
    let all = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
    for (sample, read) in [
        (json!({"input_ids": [1, 2]}), 0),
        (json!({"text": "a"}), 1),
        (json!({"prompt": "q", "completion": "x"}), 4),
    ] {
        let data = model.open(&sample).unwrap();
        assert_eq!(data.fingerprints()["the data file"], hash(&["data.jsonl"]));
        assert_eq!(data.fingerprints()["the tokenizer or its chat template"], hash(&all[..read]));
    }
}
