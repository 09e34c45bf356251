//! The tables of `docs/keys.md` say what the parser does, and leave nothing out.

use std::collections::BTreeSet;

use super::*;
use crate::config::keys::{ALIASES, HONOURED, Handling, documented_name, join, unhonoured};

/// The cells of each row of the table under `heading`.
fn table(heading: &str) -> Vec<Vec<String>> {
    let page = std::fs::read_to_string(from_root("docs/keys.md")).unwrap();
    let below = page.split_once(&format!("# {heading}\n")).expect(heading).1.lines();
    let rows = below.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    rows.skip(2).map(|row| row.split('|').skip(1).map(|cell| cell.trim().to_owned()).collect()).collect()
}

fn quoted(cell: &str) -> Vec<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

/// The paths that a row's first two cells spell: a section, and keys in it.
fn paths(row: &[String]) -> Vec<String> {
    quoted(&row[1]).iter().map(|key| join(row[0].trim_matches('`'), key)).collect()
}

#[test]
fn keys_that_take_effect_are_listed_with_their_defaults() {
    let mut listed = BTreeSet::new();
    for row in table("Keys that take effect") {
        for (at, path) in paths(&row).into_iter().enumerate() {
            let &(_, kind, default) =
                HONOURED.iter().find(|key| documented_name(key.0) == path).expect(&path);
            let shown = row[2].split(';').nth(at).and_then(|cell| quoted(cell).first().copied());
            let shown = shown.map(|text| serde_json::from_str(text).unwrap_or_else(|_| json!(text)));
            assert_eq!(shown.map(|value| kind.convert(&value).expect(&path)), default, "{path}");
            if let setting::Kind::Choice(names) = kind {
                assert!(names.iter().all(|name| quoted(&row[3]).contains(name)), "{path}");
            }
            assert!(listed.insert(path));
        }
    }
    assert_eq!(listed, HONOURED.iter().map(|key| documented_name(key.0).to_owned()).collect());
}

#[test]
fn other_keys_are_listed_with_what_the_parser_says() {
    let mut listed = BTreeSet::new();
    for (heading, is_noted) in [("Keys that are noted", true), ("Keys that are refused", false)] {
        for row in table(heading) {
            for path in paths(&row) {
                assert_eq!(matches!(unhonoured()[&path], Handling::Noted(_)), is_noted, "{path}");
                let outcome = Config::from_json(nested(&path, json!(2)));
                let said = match outcome.as_ref().map(Config::notices) {
                    Ok([notice]) if is_noted => notice.reason(),
                    Err(ConfigError::Unsupported { advice, .. }) if !is_noted => advice,
                    _ => panic!("{path}: {outcome:?}"),
                };
                assert_eq!(said, row[2], "{path}");
                assert!(listed.insert(path));
            }
        }
    }
    assert_eq!(listed, unhonoured().keys().cloned().collect());
}

#[test]
fn other_spellings_are_listed() {
    let rows = table("Other spellings");
    let listed =
        rows.iter().map(|row| (paths(row).remove(0), join(row[0].trim_matches('`'), quoted(&row[2])[0])));
    let aliases = ALIASES.iter().filter(|(alias, key)| alias.replace(".stage3_", ".") != *key);
    let aliases = aliases.map(|&(alias, key)| (alias.to_owned(), key.to_owned()));
    assert_eq!(listed.collect::<BTreeSet<_>>(), aliases.collect());
}
